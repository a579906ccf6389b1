"""A domain's bounds as its author wrote them. isl drops those that the others imply, each time that it parses."""

import itertools
import re

import islpy as isl

from loopwright.common.domain_texts import text_of
from loopwright.ir.polyhedra.regions import Condition, Domain, Region, domain_inames, domain_parameters

_COMPARISON = re.compile(r"(<=|>=|!=|<|>|=)")


def written_conditions(domain: Domain) -> list[Condition] | None:
    """Each comparison in its text. None if the text is not known, or is more than comparisons joined by `and`."""
    body = (text_of(domain) or "").partition(":")[2].rpartition("}")[0]
    head = f"[{', '.join(domain_parameters(domain))}] -> {{ [{', '.join(domain_inames(domain))}] :"
    if not body or re.search(r"\b(or|not|exists|implies)\b|[|!;]", body):
        return None
    found = []
    for conjunct in re.split(r"\band\b|&&?", body):
        parts = _COMPARISON.split(_balanced(conjunct))
        for (left, right), operator in zip(itertools.pairwise(parts[::2]), parts[1::2], strict=True):
            try:
                found += Region.of_domain(isl.BasicSet(f"{head} {left} {operator} {right} }}")).conditions()
            except isl.Error:
                return None
    written, parsed = Region.all_of(condition.region for condition in found), Region.of_domain(domain)
    return found if written <= parsed <= written else None


def _balanced(conjunct: str) -> str:
    """Without the brackets that stand around it, or around several conjuncts."""
    text = conjunct.strip()
    while (excess := text.count("(") - text.count(")")) and text[0 if excess > 0 else -1] in "()":
        text = (text[1:] if excess > 0 else text[:-1]).strip()
    return text[1:-1] if re.fullmatch(r"\([^()]*\)", text) else text


def reparsed(domain: Domain) -> Domain:
    """As it would come out of a pickle."""
    return isl.BasicSet(str(domain))
