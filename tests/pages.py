"""Reading HTML as a browser would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """`text` is all that is shown, `tags` and `attributes` all that is used, and `rows` the cells of every table."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes, self.rows, self._in_cell = "", [], [], [], False
        self.feed(html if isinstance(html, str) else html._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")
        self.text += "\n" * (tag in ("p", "pre", "summary", "tr"))

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data
