import pytest

import loopwright as lw
from loopwright.search.dispatch.families import read_rows
from loopwright.search.dispatch.size_lists import read_sizes

CLEAN = [{"m": 100_000, "n": 16, "k": 1024}, {"m": 35, "n": 8457, "k": 2048}]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "sizes.csv").write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / "sizes.csv"

    return save


@pytest.mark.parametrize(
    "data",
    [
        "m,n,k\n100000,16,1024\n35,8457,2048",
        "\ufeffSizes for m, n and k;;\r\n;;\r\nM;N;K\r\n1e5;16;1024\r\n;;\r\n\r\n35;8457;2048\r\n;;\r\n",
        "sep=;\nM; N; K;\n1,00E+05;16,0;1.024;\n35;8 457;2'048;\n",
        'gemm\n,K,M,N,Remark\n0,"1,024","100,000",16.0,"tall, thin"\n1,2048,35,8457,\n',
        "Größen\tx\nm\tn\tk\n1E5\t16\t1024\n35\t8457\t2048\n".encode("utf-16"),
        "Größen\rm;n;k\r1e+05;16;1024\r35;8457;2048".encode("cp1252"),
        "m;n;k;Größe\n100\xa0000;16\xa0;1\u2019024;très grand\n35;8\xa0457;2048;€".encode("cp1252"),
        "# m n k of our model\n  m     n    k\n100_000  16  1024\n# a note\n35  8457  2048\n",
        "m,n,k\n100000,16,1024\nm,n,k\n35,8457,2048\n",
        "N\n\nm,n,k\n100000,16,1024\n35,8457,2048\n",
        "Layer,M,N,K,\n3,100000,16,1024,\n17,35,8457,2048,\n",
        "M,N,K,Layer No.,Type\n100000,16,1024,1,conv\n35,8457,2048,2a,fc\n",
        "Schicht;M;N;K\n1.;100.000;16;1.024\n2.;35;8.457;2.048\n",
        "#,m,n,k,# of calls\n5,100000,16,1024,80\n9,35,8457,2048,3\n",
        "m,n,k\n100000.000,16.000,1024.000\n35.000,8457.000,2048.000\n",
        'm,n,k,remark\n100000,16,1024,"two\nlines, 2"\n35,8457,2048,"12 inch\n',
    ],
)
def test_a_spreadsheets_list_reads_like_a_clean_one(saved, data):
    assert read_rows("gemm", saved(data)) == CLEAN


def test_one_column_and_options(saved):
    assert read_rows("dot", saved("Lengths\nN\n1e3\n\n2,5e4\n".replace(",", "."))) == [{"n": 1000}, {"n": 25_000}]
    assert read_rows("dot", saved("n\n1.024\n100.000\n")) == [{"n": 1024}, {"n": 100_000}]
    assert read_rows("dot", saved('n\n"2,000"\n')) == [{"n": 2000}]
    assert read_rows("gemm", saved("M;Layout\n8;NT\n")) == [{"m": 8, "layout": "nt"}]
    assert read_sizes(saved("n,N\n1,2"), ["N", "n"]) == [{"n": 1, "N": 2}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Title\n\nm;n;k\n1;2;3\n\n4;x;6", "row 6: n must be a whole number .* not 'x'"),
        ("m,n,k\n1,2.5,3", "row 2: n must be a whole number .* not '2.5'"),
        ("m,n,k\n1,,3", "row 2: n is empty"),
        ("m,n,k\n1,2", "row 2: k is empty"),
        ("m,n,k\n1,100,000,3", "row 2: '3' lies beyond the header's 3 columns"),
        ("m,n,k\n#REF!,2,3", "row 2: m must be a whole number .* not '#REF!'"),
        ("m,n,k\n1,2,3\n0,2,3", "row 3: gemm: m must be an integer from 1"),
        ("m,n,k\n1,-2,3", "row 2: n cannot be negative"),
        ("m,n,k\n1,1e999999999,3", "row 2: n must be a whole number of at most 18 digits"),
        ("m;n;k\n100.000;2;3", "row 2: m is '100.000', which may mean 100 or 100000"),
        ("n\r\n512\r\n100.000\r\n", "row 3: n is '100.000', which may mean 100 or 100000"),
        ("m,n\n100.000,2", "row 2: m is '100.000', which may mean"),
        ("m\tn\n1,000\t2", "row 2: m is '1,000', which may mean 1 or 1000"),
        ("n\n1,000", "row 2: '000' lies beyond .* If 1,000 is one number, write 1000"),
        ("n,layer\n1,000", "row 2: If 1,000 is one number"),
        ("n,layer\n1,500,first", "row 2: If 1,500 is one number"),
        ('m,n,k,name\n1,2,3,"a\n4,5,6,b\n', "row 2: a quote is never closed"),
        ('name;m;n;k\n"a;1;2;3\n"b";4;5;6\n', "row 2: a quote is never closed"),
        ('m,n,k\n1,2,3\n# see,"this\n4,5,6\n', "row 3: a quote is never closed"),
        ('"Our sizes\nm,n,k\n1,2,3\n', "row 1: a quote is never closed"),
        ("m,n,depth\n8,8,1\n8,8,2", "row 1: no size 'depth'.* start its heading with #"),
        ("m,n,k,batch\n8,8,8,32", "row 1: no size 'batch'"),
        ("m,type\n8,float64", "row 1: no size 'type'.* Did you mean 'dtype'"),
        ("m,n,kk\n1,2,3", "row 1: no size 'kk'.* Did you mean 'k'"),
        ("m,layuot\n1,nt", "row 1: no size 'layuot'"),
        ("m,layout\n1,xy", "row 2: gemm: layout must be one of"),
        ("m,n,M\n1,2,3", "row 1: the column m comes twice"),
        ("1,2,3\n4,5,6", "no row names the sizes.* m, n, k"),
        ("", "no row names the sizes"),
        ("\nm,n,k\n", "no sizes after the header in row 2"),
        ("m;n;k\n128\xd7256;2;3".encode("cp1252"), "row 2: m must be a whole number"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "save the sheet as CSV"),
        (b"PK\x03\x04\x00", "save the sheet as CSV"),
        pytest.param("m\n" + "1\n" * 1001, "1001 sizes, and the limit is 1000", id="rows"),
        pytest.param("m\n" + "1" * (2 << 20), "larger than the limit of 1 MB", id="bytes"),
    ],
)
def test_an_error_names_the_row_and_the_cause(saved, data, message):
    with pytest.raises(lw.Error, match=message):
        read_rows("gemm", saved(data))


def test_named_sets():
    assert read_rows("gemm", "square")[0] == {"m": 896, "n": 896, "k": 896}
    assert len(read_rows("dg-grad", "all")) == 7
    with pytest.raises(lw.Error, match=r"'squares' is neither a file nor a size set\. The sets are square, lapack"):
        read_rows("gemm", "squares")
