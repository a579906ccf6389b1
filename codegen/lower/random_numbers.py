"""loopy's random number generators, in C that all three targets take.

They are Philox with 10 rounds and Threefry with 20, of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy
as 1, 2, 3" (2011), which also gives the constants. loopy's own need OpenCL's vectors and pyopencl's headers.
"""

from loopy.library.random123 import FUNC_NAMES_TO_RNG, RNGInfo

_MULTIPLIERS = {
    (2, 32): [0xD256D193],
    (4, 32): [0xD2511F53, 0xCD9E8D57],
    (2, 64): [0xD2B74407B1CE6E93],
    (4, 64): [0xD2E7470EE14C6C93, 0xCA5A826395121157],
}
_KEY_STEPS = [0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B]
_PARITY = 0x1BD11BDAA9FC1A22
"""With the steps, for words of 64 bits. Those of 32 take the upper half."""
_ROTATIONS = {
    (2, 32): [13, 15, 26, 6, 17, 29, 16, 24],
    (2, 64): [16, 42, 12, 31, 16, 32, 24, 21],
    (4, 32): [10, 26, 11, 21, 13, 27, 23, 5, 6, 20, 17, 11, 25, 10, 18, 20],
    (4, 64): [14, 16, 52, 57, 23, 40, 5, 37, 25, 33, 46, 12, 58, 22, 32, 32],
}

_UPPER_HALF = {
    32: "inline uint lw_upper32(uint a, uint b) { return (uint) ((ulong) a * b >> 32); }",
    64: """inline ulong lw_upper64(ulong a, ulong b)
{
  const ulong a0 = (uint) a, a1 = a >> 32, b0 = (uint) b, b1 = b >> 32, middle = a1 * b0 + (a0 * b0 >> 32);
  return a1 * b1 + (middle >> 32) + ((a0 * b1 + (uint) middle) >> 32);
}""",
}


def preambles(function: str) -> list[tuple[str, str]]:
    """The definitions for one of loopy's names, such as ``philox4x32_f32``, each with its tag."""
    rng = FUNC_NAMES_TO_RNG[function]
    word, members, name = "uint" if rng.bits == 32 else "ulong", "xyzw"[: rng.width], rng.full_name
    counter = f"{word}{rng.width}"
    head = f"({counter} c, {word}{rng.key_width} k, {counter} *next)"
    carry = " ".join(f"if (++next->{member} == 0)" for member in members[:3][:-1]) + f" ++next->{members[:3][-1]};"
    rounds = _philox(rng, word) if rng.name == "philox" else _threefry(rng, word)
    found = [(f"90_{name}", _function(f"{counter} {name}_gen{head}", ["*next = c;", carry, *rounds, "return c;"]))]
    if function != name:
        real, suffix = ("float", "f") if function.endswith("32") else ("double", "")
        scales = [32] if real == "float" else [32, 64] if rng.bits == 32 else [64]
        body = ["*next = c;", *(f"const {counter} r{bits} = {name}_gen(*next, k, next);" for bits in scales)]
        sums = {m: " + ".join(f"({real}) r{bits}.{m} * {2.0**-bits!r}{suffix}" for bits in scales) for m in members}
        body += [f"{real}{rng.width} r;", *(f"r.{member} = {value};" for member, value in sums.items()), "return r;"]
        found.append((f"91_{function}", _function(f"{real}{rng.width} {function}{head}", body)))
    return found + [(f"89_upper{rng.bits}", _UPPER_HALF[rng.bits])] * (rng.name == "philox")


def _function(head: str, body: list[str]) -> str:
    return "\n  ".join([f"inline {head}\n{{", *body]) + "\n}"


def _constant(number: int, bits: int) -> str:
    return f"{number:#x}u" + "l" * (bits == 64)


def _philox(rng: RNGInfo, word: str) -> list[str]:
    first, *second = (_constant(number, rng.bits) for number in _MULTIPLIERS[rng.width, rng.bits])
    upper = f"lw_upper{rng.bits}"
    mixed = [f"c.x = {upper}({first}, o.x) ^ o.y ^ k.x;", f"c.y = {first} * o.x;"]
    if second:
        mixed = [f"c.x = {upper}({second[0]}, o.z) ^ o.y ^ k.x;", f"c.y = {second[0]} * o.z;"]
        mixed += [f"c.z = {upper}({first}, o.x) ^ o.w ^ k.y;", f"c.w = {first} * o.x;"]
    steps = [
        f"k.{m} += {_constant(step >> 64 - rng.bits, rng.bits)};" for m, step in zip("xy", _KEY_STEPS, strict=True)
    ]
    body = [f"const {word}{rng.width} o = c;", *mixed, *steps]
    return ["for (int n = 0; n < 10; ++n) {", *(f"  {line}" for line in body), "}"]


def _threefry(rng: RNGInfo, word: str) -> list[str]:
    members, rotations = "xyzw"[: rng.width], iter(_ROTATIONS[rng.width, rng.bits] * 3)
    keys = [*(f"k.{member}" for member in members), "last"]
    lines = [f"const {word} last = {' ^ '.join([_constant(_PARITY >> 64 - rng.bits, rng.bits), *keys[:-1]])};"]
    for turn in range(21):
        if turn % 4 == 0:
            added = [f"c.{member} += {keys[(turn // 4 + at) % len(keys)]};" for at, member in enumerate(members)]
            lines.append(" ".join([*added, f"c.{members[-1]} += {turn // 4};"]))
        pairs = ["xy"] if rng.width == 2 else ["xw", "zy"] if turn % 2 else ["xy", "zw"]
        for a, b in map(tuple, pairs if turn < 20 else []):
            by = next(rotations)
            lines.append(f"c.{a} += c.{b}; c.{b} = (c.{b} << {by} | c.{b} >> {rng.bits - by}) ^ c.{a};")
    return lines
