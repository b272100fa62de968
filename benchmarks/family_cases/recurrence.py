from collections.abc import Iterable

from family_cases import Array, Case, weights

# In a cell, `@` stands for this step and `~` for the step before.
CELLS = {
    "rnn": "sum@ = Add (p@, x@) h@ = Tanh (sum@)",
    "gru": """
        xr@, xz@, xn@ = Split <axis = 1, num_outputs = 3> (x@)
        pr@, pz@, pn@ = Split <axis = 1, num_outputs = 3> (p@)
        sr@ = Add (xr@, pr@) r@ = Sigmoid (sr@) sz@ = Add (xz@, pz@) z@ = Sigmoid (sz@)
        reset@ = Mul (r@, pn@) sn@ = Add (xn@, reset@) n@ = Tanh (sn@)
        change@ = Sub (h~, n@) kept@ = Mul (change@, z@) h@ = Add (kept@, n@)""",
    "lstm": """
        sum@ = Add (p@, x@) si@, sf@, sg@, so@ = Split <axis = 1, num_outputs = 4> (sum@)
        i@ = Sigmoid (si@) f@ = Sigmoid (sf@) g@ = Tanh (sg@) o@ = Sigmoid (so@)
        kept@ = Mul (f@, c~) new@ = Mul (i@, g@) c@ = Add (kept@, new@)
        squashed@ = Tanh (c@) h@ = Mul (o@, squashed@)""",
}
GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def unrolled(cell: str, times: Iterable[int], axis: int = 0) -> str:
    """Run a cell over these indices of `x`, from `h` and `c`, and stack each `h` into `y`."""
    lines, before = [f"axes = Constant <value_ints = [{axis}]> ()"], ""
    times = list(times)
    for time in times:
        step = f"""
            t@ = Constant <value_int = {time}> () x@ = Gather <axis = {axis}> (x, t@)
            p@ = Gemm <transB = 1> (h~, w, b) {cell} row@ = Unsqueeze (h@, axes)"""
        lines.append(step.replace("@", str(time)).replace("~", before))
        before = str(time)
    rows = ", ".join(f"row{time}" for time in sorted(times))
    return "\n".join([*lines, f"y = Concat <axis = {axis}> ({rows})"])


def cell_weights(gates: int, hidden: int) -> dict[str, Array]:
    return {"w": weights(gates * hidden, hidden, terms=hidden), "b": weights(gates * hidden)}


def _case(kind: str, batch: int, hidden: int, steps: int = 12) -> Case:
    inputs = {"x": (steps, batch, GATES[kind] * hidden), "h": (batch, hidden)}
    if kind == "lstm":
        inputs |= {"c": (batch, hidden)}
    body, stored = unrolled(CELLS[kind], range(steps)), cell_weights(GATES[kind], hidden)
    return Case(f"{kind}, {batch} x {hidden}", {"recurrence/tiled"}, body, inputs, stored)


CASES = [_case("lstm", 1, 256), _case("gru", 16, 200), _case("rnn", 4, 24), _case("rnn", 64, 600)]
