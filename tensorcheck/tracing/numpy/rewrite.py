"""Compiles the user's source with a hook around each operation. Lines, columns and the order of evaluation stay.

The hooks are constants of the code, so that no name is added to the program. Nothing is written to `__pycache__`.
"""

import ast
from types import CodeType
from typing import Any

from tensorcheck.tracing.numpy.hooks import Hook

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_ITERATING = ("zip", "enumerate", "iter", "list", "tuple", "sorted")
_LAZY = ("zip", "enumerate", "map")  # What these yield to a library cannot be seen.
_PLACEHOLDER = "\0hook "  # Stands for a hook until the code is compiled. No source has such a string.
# Numba compiles a function from its bytecode, and would not understand the hooks.
_COMPILERS = ("jit", "njit", "vectorize", "guvectorize", "cfunc", "stencil", "jitclass", "overload", "register_jitable")


def compile_with_hooks(source: bytes | str, file: str) -> CodeType:
    tree = ast.parse(source, file)
    rewriter = _Rewriter(file, _left_to_numba(tree))
    code = compile(ast.fix_missing_locations(rewriter.visit(tree)), file, "exec", dont_inherit=True)
    return _with_hooks(code, rewriter.hooks)


def _with_hooks(code: CodeType, hooks: dict[str, Hook]) -> CodeType:
    def resolved(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_hooks(constant, hooks)
        return hooks.get(constant, constant) if isinstance(constant, str) else constant

    return code.replace(co_consts=tuple(map(resolved, code.co_consts)))


def _last_name(node: ast.AST) -> str:
    """As `njit` for `numba.njit(cache=True)`."""
    if isinstance(node, ast.Call):
        return _last_name(node.func)
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _left_to_numba(tree: ast.Module) -> set[ast.AST]:
    nodes = list(ast.walk(tree))
    imported = [
        getattr(node, "module", None) or node.names[0].name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    if not any(name.partition(".")[0] == "numba" for name in imported):
        return set()
    calls = [node for node in nodes if isinstance(node, ast.Call) and _last_name(node) in _COMPILERS]
    names = {_last_name(argument) for call in calls for argument in call.args}
    definitions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
    compiled = (
        node for node in definitions if node.name in names or {*map(_last_name, node.decorator_list)} & {*_COMPILERS}
    )
    return {*calls, *compiled}


def _has_subscript(target: ast.expr) -> bool:
    return (
        any(map(_has_subscript, target.elts))
        if isinstance(target, ast.Tuple | ast.List)
        else isinstance(target, ast.Subscript)
    )


def _is_infinity(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_infinity(node.operand)
    return _last_name(node) == "inf" or ast.unparse(node) in ("float('inf')", "float('-inf')")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, untouched: set[ast.AST]) -> None:
        self.hooks: dict[str, Hook] = {}
        self._file, self._untouched = file, untouched
        self._is_in_class = False  # There a temporary name would become a member, as of an Enum.

    def visit(self, node: ast.AST) -> Any:
        return node if node in self._untouched else super().visit(node)

    def _hooked(self, at: Any, method: str, *arguments: ast.expr, name: str = "", line: int = 0) -> ast.expr:
        """A call of one of a new Hook's methods, at the place of a node."""
        placeholder = f"{_PLACEHOLDER}{len(self.hooks)}"
        self.hooks[placeholder] = Hook(self._file, line or at.lineno, name)
        hook = ast.copy_location(ast.Constant(placeholder), at)
        function = ast.copy_location(ast.Attribute(hook, method, ast.Load()), at)
        function.end_lineno, function.end_col_offset = at.lineno, at.col_offset  # Python dates a call by its method.
        return ast.copy_location(ast.Call(function, list(arguments), []), at)

    # Expressions

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.op))
        return self._hooked(node, "apply", node.left, node.right, name=name) if name else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_negation = isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant)
        return self._hooked(node, "apply", node.operand, name="neg") if is_negation else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        return (
            self._hooked(node, "apply", node.value, node.slice, name="getitem")
            if isinstance(node.ctx, ast.Load)
            else node
        )

    def visit_Call(self, node: ast.Call) -> ast.expr:
        line = node.func.end_lineno if isinstance(node.func, ast.Attribute) else node.lineno
        iterates = isinstance(node.func, ast.Name) and node.func.id in _ITERATING
        lazy = [each for each in node.args if isinstance(each, ast.Call) and _last_name(each) in _LAZY]
        self.generic_visit(node)
        if iterates:
            node.args = [each if isinstance(each, ast.Starred) else self._iterated(each) for each in node.args]
        for each in node.args:
            if isinstance(each, ast.GeneratorExp):
                each.elt = self._hooked(each.elt, "yielded", each.elt)
            elif each in lazy and isinstance(each, ast.Call):
                each.args = [self._yielded(argument) for argument in each.args]
        for keyword in node.keywords:
            if keyword.arg == "out":
                keyword.value = self._hooked(keyword.value, "before_writing", keyword.value)
        if line and line != node.lineno:  # Python shows a method's call at the line of its name.
            node.lineno, node.col_offset = line, max(0, (node.func.end_col_offset or 0) - len(_last_name(node.func)))
        node.func = self._hooked(node, "callee", node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute | ast.Name) -> ast.expr:
        self.generic_visit(node)
        is_literal = isinstance(node.ctx, ast.Load) and _last_name(node) == "nan"
        return self._hooked(node, "literal", node) if is_literal else node

    visit_Name = visit_Attribute

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """`x != x` tests for NaN, and `x == inf` for Inf."""
        left, right = node.left, node.comparators[0]
        is_nan_test, is_inf_test = ast.dump(left) == ast.dump(right), _is_infinity(right)
        self.generic_visit(node)
        if (is_nan_test or is_inf_test) and not isinstance(left, ast.Constant):
            node.left = self._hooked(left, "tested", node.left, name="isnan" if is_nan_test else "isinf")
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        self.generic_visit(node)
        node.value = self._hooked(node.value, "formatted", node.value)
        return node

    def _iterated(self, node: ast.expr) -> ast.expr:
        return self._hooked(node, "iterated", node)

    def _yielded(self, node: ast.expr) -> ast.expr:
        """For an argument of `zip` or `map`. The hook goes inside the one that iterates."""
        if isinstance(node, ast.Call) and _last_name(node) == "iterated":
            node.args = [self._yielded(node.args[0])]
            return node
        return node if isinstance(node, ast.Starred) else self._hooked(node, "yielded", node)

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        self.generic_visit(node)
        node.value = self._iterated(node.value) if isinstance(node.ctx, ast.Load) else node.value
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.generic_visit(node)
        node.iter = self._iterated(node.iter)
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.generic_visit(node)
        node.body = self._hooked(node.body, "returned", node.body)
        return node

    # Statements

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        node.iter = self._iterated(node.iter)
        return node

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        self.generic_visit(node)
        node.value = node.value and self._hooked(node.value, "returned", node.value)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = self._iterated(node.value)
        if self._is_in_class or not any(map(_has_subscript, node.targets)):
            return node
        kept: dict[str, ast.expr] = {}  # Each target, by the temporary name that stands in for it.
        node.targets = [self._with_temporaries(target, kept) for target in node.targets]
        stores = [self._store(target, self._name(name, target)) for name, target in kept.items()]
        return self._cleaning_up(node, [node, *stores], list(kept))

    def _with_temporaries(self, target: ast.expr, kept: dict[str, ast.expr]) -> ast.expr:
        if isinstance(target, ast.Tuple | ast.List):
            target.elts = [self._with_temporaries(each, kept) for each in target.elts]
        elif isinstance(target, ast.Starred):
            target.value = self._with_temporaries(target.value, kept)
        else:
            kept[name := f".value{len(kept)}"] = target
            return self._name(name, target, ast.Store())
        return target

    def _store(self, target: ast.expr, value: ast.expr) -> ast.stmt:
        if isinstance(target, ast.Subscript):
            return ast.copy_location(
                ast.Expr(self._hooked(target, "apply", target.value, target.slice, value, name="setitem")), target
            )
        return ast.copy_location(ast.Assign([target], value), target)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        """`a[i] += b` becomes `a[i] = iadd(a[i], b)`, with `a` and `i` evaluated once."""
        self.generic_visit(node)
        if self._is_in_class or not (operator := _OPERATORS.get(type(node.op))):
            return node
        target, parts = node.target, {}
        if isinstance(target, ast.Name):
            current: ast.expr = self._name(target.id, target)
        elif isinstance(target, ast.Attribute):
            parts[".owner"], target.value = target.value, self._name(".owner", target)
            current = ast.copy_location(ast.Attribute(target.value, target.attr, ast.Load()), target)
        else:
            parts[".owner"], target.value = target.value, self._name(".owner", target)
            parts[".index"], target.slice = target.slice, self._name(".index", target)
            current = self._hooked(target, "apply", target.value, target.slice, name="getitem")
        result = self._hooked(
            node, "apply", self._hooked(target, "before_writing", current), node.value, name=f"i{operator}"
        )
        body: list[ast.stmt] = [
            ast.copy_location(ast.Assign([self._name(name, node, ast.Store())], part), node)
            for name, part in parts.items()
        ]
        body.append(self._store(target, result))
        return self._cleaning_up(node, body, list(parts)) if parts else body[0]

    def _name(self, name: str, at: ast.AST, context: ast.expr_context | None = None) -> ast.Name:
        return ast.copy_location(ast.Name(name, context or ast.Load()), at)

    def _cleaning_up(self, at: ast.stmt, body: list[ast.stmt], names: list[str]) -> ast.stmt:
        """Temporary names must keep nothing alive, even after an exception."""
        reset = ast.Assign([self._name(name, at, ast.Store()) for name in names], ast.Constant(None))
        delete = ast.Delete([self._name(name, at, ast.Del()) for name in names])
        return ast.copy_location(ast.Try(body, [], [], [ast.copy_location(each, at) for each in (reset, delete)]), at)

    # What is left as it is

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> ast.stmt:
        """Only the body: annotations may be read as text, and decorators and bases compute no values."""
        outer, self._is_in_class = self._is_in_class, isinstance(node, ast.ClassDef)
        node.body = [self.visit(statement) for statement in node.body]
        self._is_in_class = outer
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        node.body = [self.visit(statement) for statement in node.body]
        return node
