"""Layouts of common programs' output, in which some numbers are not data. Patterns ignore letter case."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple


class KnownLayout(NamedTuple):
    name: str  # for notes
    first_row: str = "(?!)"  # recognises the layout by the start of the header or first row, joined by tabs
    label_names: str = "(?!)"  # the columns with these names are labels
    label_count: int = 0  # and so are this many leading columns
    preamble: str = "(?!)"  # recognises the layout by the start of the text; the match is skipped
    is_unquoted: bool = False  # cells are separated by spaces, and quotes and # are ordinary characters
    header: bool | None = None
    ignored_lines: str = ""  # skipped in any table if they start so; case-sensitive, and must contain "_"
    is_transposed_only: bool = False


AXIS, COORDINATES = "an axis", "genomic coordinates"
_CHROMOSOME = r"chr|chrom|chromosome|chromosome_name|seq_?names?|contig"
_POSITION = r"(chrom|gene|tx)?[._ ]?(start|end|stop|pos|position)([._ ]position)?|bp|mapinfo"
_GENE = r"gene[._ ]?id|entrez.*|(gene|exon|eff|effective)?[._ ]?length"
_AXIS = (
    r"(wave[._ ]?(length|number)s?|raman[._ ]?shift|chemical[._ ]?shift|frequency|(photon |binding )?energy|"
    r"(retention )?time|2[- ]?(theta|θ)|lambda|λ|wl|m/?z|ppm|nm|[uµμ]m|k?ev|[kmgt]?hz|cm\^?-1|cm⁻¹|1/cm)"
    r"(\s*[(\[/].*|[._ ,]+(in )?(nm|[uµμ]m|cm\S*|k?ev|[kmgt]?hz|m?s|min))?(\.\d+)?"
)
_HTSEQ = "__(no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)"
_WORD2VEC = r"\d+ (?P<width>\d{1,9}) *\r?\n(?=\S+(?P<values>(?:[ \t]-?\d[\d.e+-]*){2,}+))"  # "count width"
_GLOVE = r'(?=[a-z]\S*( -?\d[\d.e+-]*+){25}.*\n[^\s"]+ )'
KNOWN_LAYOUTS = (
    KnownLayout("PLINK sample fields", r"(FID\t)?IID\t", "FID|IID|SID|PAT|MAT|SEX|PHENOTYPE|PHENO1"),
    KnownLayout("PLINK variant fields", r"CHR\tSNP\t\(C\)M\tPOS\t", label_count=6),
    KnownLayout("gene annotations", r"gene[._ ]?id\t|entrez|target_id\tlength\t", _GENE),
    KnownLayout(  # featureCounts, HOMER, deepTools, exported GRanges
        COORDINATES,
        rf"(?=(.*\t)?'?({_CHROMOSOME})'?\t)(.*\t)?'?({_POSITION})'?\t",
        rf"'?({_CHROMOSOME}|{_POSITION}|{_GENE}|strand|width|cm|(peak )?score|distance to tss)'?",
    ),
    KnownLayout(COORDINATES, r"(chr)?\w{1,5}\t\d+\t\d+\t[^\t]*\t[\d.]+\t[-+.]\t", label_count=6),
    KnownLayout(COORDINATES, r"chr\w+\t\d+\t\d+\t", label_count=3),
    KnownLayout("HTSeq totals", "", f"X?{_HTSEQ}", ignored_lines=_HTSEQ),
    KnownLayout("STAR totals", ignored_lines=r"N_(unmapped|multimapping|noFeature|ambiguous)\b"),
    KnownLayout("GEO probe ids", r"ID_REF\t", label_count=1, ignored_lines="!([Ss]eries|[Ss]ample|dataset)_"),
    KnownLayout("GCT annotations", label_count=2, preamble=r"#1\.2\s+\d+\s+\d+[ \t\r]*\n", header=True),
    KnownLayout("word2vec words", label_count=1, preamble=_WORD2VEC, is_unquoted=True, header=False),
    KnownLayout("GloVe words", label_count=1, preamble=_GLOVE, is_unquoted=True),
    KnownLayout(AXIS, "", f"{_AXIS}|{_POSITION}|{_GENE}", is_transposed_only=True),
)
IGNORED_LINE = "|".join(layout.ignored_lines for layout in KNOWN_LAYOUTS if layout.ignored_lines)


def match_preamble(text: bytes) -> tuple[KnownLayout | None, int]:
    """The layout whose preamble `text` starts with, and the length of that preamble."""
    for layout in KNOWN_LAYOUTS:
        match = re.match(layout.preamble.encode(), text)
        if match and (not match.groupdict() or int(match["width"]) == len(match["values"].split())):
            return layout, match.end()
    return None, 0


def find_label_columns(
    first_row: Sequence[str], known: KnownLayout | None = None, transposed: bool = False
) -> dict[int, str]:
    """The layout's name for each label column, under `known` and the layouts that `first_row` matches."""
    reasons, joined_row = dict[int, str](), "\t".join(first_row[:30])[:2000] + "\t"
    for layout in reversed(KNOWN_LAYOUTS):
        is_applicable = transposed or not layout.is_transposed_only
        if layout == known or (is_applicable and re.match(layout.first_row, joined_row, re.IGNORECASE)):
            is_label = re.compile(layout.label_names, re.IGNORECASE).fullmatch
            for index, cell in enumerate(first_row):
                if index < layout.label_count or is_label(cell):
                    reasons[index] = layout.name
    return reasons
