"""Label selectors, in their structured form and as kubectl's `-l` writes them."""

import re
from collections.abc import Iterable, Mapping
from typing import cast, get_args

from berth.model.errors import BadInput, quoted, suggestion
from berth.model.node_rules import NODE_NAME, Operator, Requirement, is_integer
from berth.translate.objects.core import Expression, LabelSelector, NodeTerm

_KEY = r"[\w./-]+"
_CLAUSE = re.compile(
    rf"\s*(?:!\s*(?P<absent>{_KEY})|(?P<key>{_KEY})"
    r"(?:\s*(?P<sign>==?|!=)\s*(?P<value>[\w.-]*)|\s+(?P<word>in|notin)\s*\((?P<values>[\w.,\s-]*)\))?)\s*(?:,|$)"
)


def read_expression(expression: Expression) -> Requirement:
    if expression.operator not in get_args(Operator):
        fix = suggestion(expression.operator, get_args(Operator))
        raise BadInput(f"{quoted(expression.operator)} is not an operator; {fix}")
    return Requirement(expression.key, cast(Operator, expression.operator), tuple(expression.values))


def is_usable(requirement: Requirement) -> bool:
    """Kubernetes takes a requirement with the wrong number of values to match nothing."""
    values = requirement.values
    if requirement.operator in ("Gt", "Lt"):
        return len(values) == 1 and is_integer(values[0])
    return bool(values) == (requirement.operator in ("In", "NotIn"))


def equal_to(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def read_selector(selector: LabelSelector) -> tuple[Requirement, ...]:
    return (*equal_to(selector.match_labels), *map(read_expression, selector.match_expressions))


def selects(selector: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    return all(is_usable(requirement) and requirement.allows(labels.get(requirement.key)) for requirement in selector)


def read_node_term(term: NodeTerm) -> tuple[Requirement, ...]:
    """Nothing, for a term that matches no node."""
    labels = [read_expression(expression) for expression in term.match_expressions]
    fields = [read_expression(expression) for expression in term.match_fields]
    if any(f.key != "metadata.name" or f.operator not in ("In", "NotIn") or len(f.values) != 1 for f in fields):
        return ()
    if not all(requirement.key and is_usable(requirement) for requirement in labels):
        return ()
    return (*labels, *(field._replace(key=NODE_NAME) for field in fields))


def parse_selector(text: str) -> tuple[Requirement, ...]:
    """`pool=a,tier!=spot,zone in (x,y),gpu,!old`."""
    requirements = []
    position = 0
    while text[position:].strip():
        clause = _CLAUSE.match(text, position)
        if not clause:
            raise BadInput(f"{quoted(text[position:])} is not a label selector; write it like pool=a,zone in (x,y)")
        position = clause.end()
        if clause["sign"] or clause["word"]:
            values = [clause["value"]] if clause["sign"] else clause["values"].split(",")
            negated = clause["sign"] == "!=" or clause["word"] == "notin"
            requirements.append(Requirement(clause["key"], "NotIn" if negated else "In", tuple(map(str.strip, values))))
        else:
            requirements.append(
                Requirement(clause["key"] or clause["absent"], "Exists" if clause["key"] else "DoesNotExist")
            )
    return tuple(requirements)
