"""The visible text of each document format is extracted with its structure, or the file is rejected."""

import time

import pytest
from document_samples import build_docx, draw_text, write_archive, write_docx, write_pdf, write_pdf_pages
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from samples import FACT

from longreach.common.errors import InputError
from longreach.data.document_loaders import read_documents

SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONSHIPS = f"{SCHEMAS}/officeDocument/2006/relationships"
FULL_PAGE_IMAGE = "q 600 0 0 800 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID a EI Q\n"


def load_lines(path):
    return [line for line in read_documents([str(path)]).splitlines() if line]


def format_relationships(relationship_type, *targets):
    entries = "".join(
        f'<Relationship Id="r{index}" Type="{RELATIONSHIPS}/{relationship_type}" Target="{target}"/>'
        for index, target in enumerate(targets)
    )
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{entries}</Relationships>'


def format_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def format_form_field(data):
    start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
    return f'{format_run("Value: ")}{start}<w:r><w:fldChar w:fldCharType="end"/></w:r>'


POWER = format_run("10") + format_run("3", '<w:vertAlign w:val="superscript"/>')


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        (POWER + format_run(" mg"), "10³ mg"),
        (f'<w:pPr><w:pStyle w:val="Heading1"/></w:pPr>{POWER}', "## 10³"),
        (f"{POWER}{format_run(' ')}<m:oMath><m:r><m:t>x</m:t></m:r></m:oMath>", "10³ $x$"),
        (format_run("v") + format_run("max", '<w:vertAlign w:val="subscript"/>'), "v_(max)"),
        (format_run("shown") + format_run(" HIDDEN", "<w:vanish/>"), "shown"),
        (format_run("a_b &lt;c&gt; &amp; ") + format_run("old", "<w:strike/>"), "a_b <c> & ~~old~~"),
        (f"<w:del><w:r><w:delText>100</w:delText></w:r></w:del><w:ins>{format_run('200')}</w:ins>", "200"),
        (f"{format_run('Name: ')}<w:sdt><w:sdtContent>{format_run('Ada')}</w:sdtContent></w:sdt>", "Name: Ada"),
        (format_form_field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'), "Value: [x]"),
        (format_form_field('<w:checkBox><w:default w:val="0"/></w:checkBox>'), "Value: [ ]"),
        (
            format_form_field(
                '<w:ddList><w:result w:val="1"/><w:listEntry w:val="a"/><w:listEntry w:val="b"/></w:ddList>'
            ),
            "Value: b",
        ),
        (f'{format_run("one ")}<w:dir w:val="rtl">{format_run("two")}</w:dir>', "one two"),
        (
            f"<w:r><w:ruby><w:rt>{format_run('ひ')}</w:rt><w:rubyBase>{format_run('日')}</w:rubyBase></w:ruby></w:r>",
            "日",
        ),
    ],
    ids=lambda value: "xml" if "<w:" in value else value,
)
def test_docx_paragraph(tmp_path, paragraph, expected):
    write_docx(tmp_path / "a.docx", f"<w:p>{paragraph}</w:p>")
    assert load_lines(tmp_path / "a.docx") == [expected]


def test_docx_numbering_styles_header_and_footer(tmp_path):
    document = build_docx("")
    for text in ("First", "Second"):
        document.add_paragraph(text, "List Number")
        document.add_paragraph("between")
    document.styles.add_style("Exponent", WD_STYLE_TYPE.CHARACTER).font.superscript = True
    document.add_paragraph("5 m").add_run("2", "Exponent")
    document.sections[0].header.paragraphs[0].text = "contract no 7731"
    document.sections[0].footer.paragraphs[0].text = "DRAFT"
    document.save(tmp_path / "a.docx")
    expected = ["1. First", "between", "2. Second", "between", "5 m²", "contract no 7731", "DRAFT"]
    assert load_lines(tmp_path / "a.docx") == expected


def test_docx_multilevel_numbering(tmp_path):
    paragraph = '<w:p><w:pPr><w:numPr><w:ilvl w:val="{}"/><w:numId w:val="90"/></w:numPr></w:pPr>{}</w:p>'
    document = build_docx("".join(paragraph.format(level, format_run("text")) for level in (0, 1, 1, 0)))
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{label}"/></w:lvl>'
        for level, (style, label) in enumerate([("upperRoman", "Article %1"), ("lowerLetter", "(%2)")])
    )
    numbering = f'<w:abstractNum w:abstractNumId="90">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="90"><w:abstractNumId w:val="90"/></w:num>'
    document.part.numbering_part.element.extend(parse_xml(f"<w:numbering {nsdecls('w')}>{numbering}</w:numbering>"))
    document.save(tmp_path / "a.docx")
    assert load_lines(tmp_path / "a.docx") == [
        "- Article I text",
        "    - (a) text",
        "    - (b) text",
        "- Article II text",
    ]


def test_docx_footnotes_and_diagrams(tmp_path):
    document = build_docx(f'<w:p>{format_run("Fee $40")}<w:r><w:footnoteReference w:id="7"/></w:r></w:p>')
    note = f'<w:footnote w:id="7"><w:p><w:r><w:footnoteRef/></w:r>{format_run(" Per month.")}</w:p></w:footnote>'
    for name, relationship, content in (
        ("footnotes", "footnotes", f"<w:footnotes {nsdecls('w')}>{note}</w:footnotes>"),
        ("diagrams/data1", "diagramData", f"<data {nsdecls('a')}><a:p><a:r><a:t>Board</a:t></a:r></a:p></data>"),
    ):
        part = Part(PackURI(f"/word/{name}.xml"), "application/xml", content.encode(), document.part.package)
        document.part.relate_to(part, f"{RELATIONSHIPS}/{relationship}")
    document.save(tmp_path / "a.docx")
    assert load_lines(tmp_path / "a.docx") == ["Fee $40[^1]", "[^1]: Per month.", "Text in diagrams:", "Board"]


def test_long_monospaced_docx_takes_linear_time(tmp_path):
    paragraph = f'<w:p><w:pPr><w:pStyle w:val="Code"/></w:pPr>{format_run("    " + FACT * 6)}</w:p>'
    document = build_docx(paragraph * 600)
    document.styles.add_style("Code", WD_STYLE_TYPE.PARAGRAPH)
    document.save(tmp_path / "a.docx")
    load_lines(tmp_path / "a.docx")  # imports docling
    start_time = time.process_time()
    assert load_lines(tmp_path / "a.docx") == ["```", *["    " + FACT * 6] * 600, "```"]
    assert time.process_time() - start_time < 5


def test_docx_with_embedded_document_is_rejected(tmp_path):
    write_docx(tmp_path / "a.docx", f"<w:p>{format_run(FACT)}</w:p><w:altChunk/>")
    with pytest.raises(InputError, match=r"a\.docx embeds another document"):
        load_lines(tmp_path / "a.docx")


def test_archive_over_unpacked_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("longreach.data.document_formats.archive.MAX_UNPACKED_BYTES", 1000)
    write_docx(tmp_path / "a.docx", "")
    with pytest.raises(InputError, match=r"a\.docx unpacks to over the limit of 1,000 bytes"):
        load_lines(tmp_path / "a.docx")


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<h1>10<sup>3</sup></h1>$40<sup><a href=#n>1</a></sup> H<sub>2</sub>O", ["# 10³", "$40¹ H₂O"]),
        ("<style>.s{vertical-align:super}</style>x<span class=s>n+1</span>", ["x^(n+1)"]),
        ("<style>.h{display:none}</style>a<p class=h>1<p hidden>2<p style='visibility:hidden'>3<!--4-->", ["a"]),
        ("<style>@media print{p{display:none}}</style><p>a_b*c “d” <del>e</del>", ["a_b*c “d” ~~e~~"]),
        ("Name<input value=Ada><input type=password value=1><input type=hidden value=2>", ["Name Ada"]),
        ("<input type=checkbox checked>a<select><option>b<option selected value=1>c</select>", ["[x] a c"]),
        ("<ol start=7><li>x</ol><ol type=a start=2><li>y<li value=27>z</ol>", ["7. x", "- b. y", "- aa. z"]),
        ("<ol style='list-style-type:upper-roman' start=4><li>x</ol>", ["- IV. x"]),
        ("<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>", ["(1)/(x²)"]),
        ("<table><tr><th>a<th>b<tr><td><td>007</table>", ["| a | b |", "| --- | --- |", "|  | 007 |"]),
        ("<img alt=Logo src='data:image/png;base64,AAAA'>", ["Logo"]),
    ],
)
def test_html(tmp_path, markup, expected):
    (tmp_path / "a.html").write_text(markup, encoding="utf-8")
    assert load_lines(tmp_path / "a.html") == expected


@pytest.mark.parametrize("encoding", ["windows-1252", "shift_jis", "utf-16"])
def test_html_in_declared_encoding(tmp_path, encoding):
    (tmp_path / "a.html").write_text(f"<meta charset={encoding}>20° ±5", encoding=encoding)
    assert load_lines(tmp_path / "a.html") == ["20° ±5"]


@pytest.mark.parametrize(("declaration", "encoding"), [("", "windows-1252"), ("<meta charset=utf-8>", "UTF-8")])
def test_html_in_undeclared_encoding_is_rejected(tmp_path, declaration, encoding):
    (tmp_path / "a.html").write_text(f"{declaration}£500", encoding="cp1252")
    with pytest.raises(InputError, match=rf"a\.html .*{encoding}"):
        load_lines(tmp_path / "a.html")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("BT /F1 12 Tf 50 700 Td (10) Tj /F1 8 Tf 4 Ts (3) Tj /F1 12 Tf 0 Ts ( mg) Tj ET", "10³ mg"),
        ("BT /F1 12 Tf 50 700 Td (10) Tj 5 Ts (3) Tj 0 Ts ( mg) Tj ET", "10³ mg"),
        ("BT /F1 12 Tf 0 1 -1 0 300 50 Tm (H) Tj /F1 8 Tf -2 Ts (2) Tj /F1 12 Tf 0 Ts (O) Tj ET", "H₂O"),
        ("BT /F1 12 Tf 50 700 Td [(caf\xb4) 400 (e)] TJ ET", "café"),
        (draw_text("a com-") + draw_text("pact form", y=686), "a com-pact form"),
    ],
)
def test_pdf_line(tmp_path, content, expected):
    write_pdf_pages(tmp_path / "a.pdf", content)
    assert load_lines(tmp_path / "a.pdf") == [expected]


def test_pdf_table_keeps_columns_of_empty_cells(tmp_path):
    rows = [("Item", "Debit", "Credit"), ("Rent", "500", ""), ("Salary", "", "900")]
    cells = (draw_text(text, 50 + 100 * x, 700 - 20 * y) for y, row in enumerate(rows) for x, text in enumerate(row))
    write_pdf_pages(tmp_path / "a.pdf", "".join(cells))
    header, rent, salary = load_lines(tmp_path / "a.pdf")
    assert (rent.index("500"), salary.index("900")) == (header.index("Debit"), header.index("Credit"))


def test_pdf_form_values_follow_their_labels(tmp_path):
    labels = ["Signed by:", "Agreed:", "Declined:", "Internal:"]
    fields = [
        {"FT": "/Tx", "V": "Ada Lovelace"},
        {"FT": "/Btn", "V": "/Yes", "AS": "/Yes", "AP": {"N": {"Yes": {}}}},
        {"FT": "/Btn", "V": "/Off", "AS": "/Off", "AP": {"N": {"Yes": {}}}},
        {"FT": "/Tx", "V": "HIDDEN", "F": 2},
    ]
    fields = [field | {"Rect": [150, 696 - 40 * index, 300, 712 - 40 * index]} for index, field in enumerate(fields)]
    content = "".join(draw_text(label, y=700 - 40 * index) for index, label in enumerate(labels))
    write_pdf_pages(tmp_path / "a.pdf", content, fields=fields)
    lines = [" ".join(line.split()) for line in load_lines(tmp_path / "a.pdf")]
    assert lines == ["Signed by: Ada Lovelace", "Agreed: [x]", "Declined: [ ]", "Internal:"]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: write_pdf(path, "", ""), "scanned"),
        (lambda path: write_pdf_pages(path, *(FULL_PAGE_IMAGE + draw_text(f"Copy {n}") for n in (1, 2))), "scanned"),
        (lambda path: write_pdf(path, "\1\3\4\5"), "no text that can be extracted"),
        (lambda path: write_pdf(path, FACT, password="secret"), "is encrypted"),
        (lambda path: path.write_bytes(b"%PDF-1.4\n1 0 obj"), "damaged"),
    ],
)
def test_unreadable_pdf_is_rejected(tmp_path, write, cause):
    write(tmp_path / "lease.pdf")
    with pytest.raises(InputError, match=f"lease.pdf.*{cause}"):
        read_documents([str(tmp_path)])


def test_pdf_pages_without_text_are_reported(tmp_path, capsys):
    table = "".join(draw_text("cell", 50 + 100 * x, 700 - 20 * y) for x in range(4) for y in range(8))
    write_pdf_pages(tmp_path / "a.pdf", table, "0 0 600 800 re f", FULL_PAGE_IMAGE + draw_text("3"), draw_text(FACT))
    assert load_lines(tmp_path / "a.pdf")[-1] == FACT
    assert "2 of its 4 pages have no text (2, 3)" in capsys.readouterr().err


def test_pdf_of_400_pages_is_read_completely(tmp_path):
    page_texts = [f"Page {index}" for index in range(400)]
    write_pdf(tmp_path / "a.pdf", *page_texts)
    assert load_lines(tmp_path / "a.pdf") == page_texts


def write_xlsx(path, rows):
    namespaces = f'xmlns="{SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{RELATIONSHIPS}"'
    sheets = '<sheet name="Rates" sheetId="1" r:id="r0"/><sheet name="B" sheetId="2" r:id="r1" state="hidden"/>'
    worksheet = f"<worksheet {namespaces}><sheetData>{{}}</sheetData></worksheet>"
    parts = {
        "_rels/.rels": format_relationships("officeDocument", "xl/workbook.xml"),
        "xl/workbook.xml": f"<workbook {namespaces}><sheets>{sheets}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": format_relationships("worksheet", "worksheets/a.xml", "worksheets/b.xml"),
        "xl/styles.xml": f'<styleSheet {namespaces}><cellXfs><xf/><xf numFmtId="10"/></cellXfs></styleSheet>',
        "xl/drawings/drawing1.xml": f"<wsDr {nsdecls('a')}><a:p><a:r><a:t>Provisional</a:t></a:r></a:p></wsDr>",
        "xl/worksheets/a.xml": worksheet.format(rows),
        "xl/worksheets/b.xml": worksheet.format('<row r="1"><c r="A1"><v>666</v></c></row>'),
    }
    write_archive(path, parts)


def test_xlsx_has_displayed_values_of_visible_cells(tmp_path):
    power = '<r><t>10</t></r><r><rPr><vertAlign val="superscript"/></rPr><t>3</t></r>'
    cells = (
        f'<c r="A1" s="1"><v>0.075</v></c><c r="B1" t="inlineStr"><is>{power}</is></c><c r="C1"><f>1+1</f><v>2</v></c>'
    )
    write_xlsx(tmp_path / "a.xlsx", f'<row r="1">{cells}</row><row r="2" hidden="1"><c r="A2"><v>666</v></c></row>')
    lines = load_lines(tmp_path / "a.xlsx")
    assert lines[-3:] == ["| 7.50% | 10³ | 2 |", "Text in drawings:", "Provisional"]
    assert "666" not in "".join(lines)


def test_xlsx_formula_without_result_is_rejected(tmp_path):
    write_xlsx(tmp_path / "a.xlsx", '<row r="1"><c r="A1"><f>1+1</f><v/></c></row>')
    with pytest.raises(InputError, match=r"a\.xlsx has a formula without a saved result in cell A1"):
        load_lines(tmp_path / "a.xlsx")


def test_pptx_has_visible_shapes_of_visible_slides(tmp_path):
    namespaces = f'xmlns="{SCHEMAS}/presentationml/2006/main" {nsdecls("a", "r")}'

    def format_shape(text, attributes="", placeholder=""):
        properties = f'<nvSpPr><cNvPr id="1" name="" {attributes}/><nvPr>{placeholder}</nvPr></nvSpPr>'
        return f"<sp>{properties}<txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></txBody></sp>"

    def format_slide(shapes, attributes="", tag="sld"):
        return f"<{tag} {namespaces} {attributes}><cSld><spTree>{shapes}</spTree></cSld></{tag}>"

    shapes = format_shape('10</a:t></a:r><a:r><a:rPr baseline="30000"/><a:t>3') + format_shape("HIDDEN", 'hidden="1"')
    slide_list = '<sldIdLst><sldId id="256" r:id="r0"/><sldId id="257" r:id="r1"/></sldIdLst>'
    parts = {
        "_rels/.rels": format_relationships("officeDocument", "ppt/presentation.xml"),
        "ppt/presentation.xml": f"<presentation {namespaces}>{slide_list}</presentation>",
        "ppt/_rels/presentation.xml.rels": format_relationships("slide", "slides/a.xml", "slides/b.xml"),
        "ppt/slides/a.xml": format_slide(shapes + format_shape("Draft", placeholder='<ph type="ftr"/>')),
        "ppt/slides/_rels/a.xml.rels": format_relationships("notesSlide", "../notesSlides/a.xml"),
        "ppt/notesSlides/a.xml": format_slide(format_shape("NOTES", placeholder='<ph type="body"/>'), tag="notes"),
        "ppt/slides/b.xml": format_slide(format_shape("HIDDEN"), 'show="0"'),
    }
    write_archive(tmp_path / "a.pptx", parts)
    assert load_lines(tmp_path / "a.pptx") == ["10³", "Draft"]


def write_epub(path, **other_parts):
    chapter = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/><link rel="stylesheet" href="s.css"/></head>'
    items = "".join(f'<item id="{name}" href="{name}.xhtml" media-type="application/xhtml+xml"/>' for name in "ab")
    spine = '<spine><itemref idref="b"/><itemref idref="a"/></spine>'
    parts = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
        '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/></rootfiles></container>',
        "book.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest>{spine}</package>',
        "s.css": ".power{vertical-align:super} .hidden{display:none}",
        "a.xhtml": f'{chapter}<body><p>10<span class="power">3</span></p><p class="hidden">HIDDEN</p></body></html>',
        "b.xhtml": f"{chapter}<body><h1>Café H<sub>2</sub>O</h1></body></html>",
    }
    write_archive(path, parts | other_parts)


def test_epub_has_visible_text_in_spine_order(tmp_path):
    write_epub(tmp_path / "a.epub")
    assert load_lines(tmp_path / "a.epub") == ["# Café H₂O", "10³"]


def test_epub_with_drm_is_rejected(tmp_path):
    write_epub(tmp_path / "a.epub", **{"META-INF/encryption.xml": '<e><CipherReference URI="a.xhtml"/></e>'})
    with pytest.raises(InputError, match=r"a\.epub is encrypted"):
        load_lines(tmp_path / "a.epub")
