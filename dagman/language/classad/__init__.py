"""ClassAds, the expression language of HTCondor's submit files and of Stork's."""

from dagman.language.classad.evaluator import Ad, evaluate
from dagman.language.classad.lexer import ClassAdSyntaxError
from dagman.language.classad.parser import parse
from dagman.language.classad.records import Field, RecordValue, parse_records
from dagman.language.classad.spelling import literal, unparse
from dagman.language.classad.tree import Expr, clauses, references
from dagman.language.classad.values import ERROR, UNDEFINED, Value, is_true

__all__ = [
    "ERROR",
    "UNDEFINED",
    "Ad",
    "ClassAdSyntaxError",
    "Expr",
    "Field",
    "RecordValue",
    "Value",
    "clauses",
    "evaluate",
    "is_true",
    "literal",
    "parse",
    "parse_records",
    "references",
    "unparse",
]
