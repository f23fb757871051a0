"""What importing a module does besides defining names, such as seeding a generator or setting a library's option.

A fingerprint follows the names that a function uses, and cannot see this.
"""

import ast
import warnings
from functools import lru_cache
from hashlib import sha256

_ONLY_DEFINE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Pass)


@lru_cache(maxsize=1024)
def digest_of_top_level(text: bytes | None) -> bytes:
    """Empty for a module that only defines names. It is blind to comments and layout."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text or b"").body
    except (SyntaxError, ValueError):  # the job that imports it will say so
        return b""
    acting = [each for each in statements if _may_act(each)]
    if not acting:
        return b""
    return sha256("".join(map(ast.dump, _with_what_they_use(acting, statements))).encode()).digest()


def _may_act(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant()):  # a docstring
            return False
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return False
        case ast.Assign() | ast.AnnAssign():
            return any(map(_calls_or_alters, ast.walk(statement)))
    return not isinstance(statement, _ONLY_DEFINE)


def _calls_or_alters(part: ast.AST) -> bool:
    is_altered = isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store)
    return is_altered or isinstance(part, ast.Call)


def _with_what_they_use(acting: list[ast.stmt], statements: list[ast.stmt]) -> list[ast.stmt]:
    """`seed(SEED)` rests on the line that sets SEED, and `setup()` on that function. In the module's order."""
    defining: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        for name in _defined_by(statement):
            defining.setdefault(name, []).append(statement)
    used, unseen = set(acting), list(acting)
    while unseen:
        for part in ast.walk(unseen.pop()):
            if isinstance(part, ast.Name):
                unseen += (new := [each for each in defining.pop(part.id, ()) if each not in used])
                used.update(new)
    return [each for each in statements if each in used]


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in statement.names]
    stored = (part for part in ast.walk(statement) if isinstance(part, ast.Name))
    return [part.id for part in stored if isinstance(part.ctx, ast.Store)]
