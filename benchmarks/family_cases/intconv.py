import numpy as np

from family_cases import Case, integers


def _case(name: str, image: tuple[int, ...], filters: int, size: int, stride: int) -> Case:
    window = f"pads = {[size // 2] * 4}, strides = {[stride] * 2}"
    body = f"""
        bytes, step, zero = DynamicQuantizeLinear (x)
        sums = ConvInteger <{window}> (bytes, w, zero, middle) whole = Cast <to = 1> (sums)
        scale = Mul (step, own) scaled = Mul (whole, scale) gate = Sigmoid (scaled)
        y = Mul (scaled, gate)
    """
    w = integers("uint8", filters, image[1], size, size)
    middle, own = np.array(131, np.uint8), np.array(1e-3, np.float32)
    return Case(name, {"intconv"}, body, {"x": image}, {"w": w, "middle": middle, "own": own})


CASES = [
    _case("a stem", (1, 3, 224, 224), filters=16, size=3, stride=2),
    _case("3x3", (1, 64, 40, 40), filters=64, size=3, stride=1),
    _case("1x1", (1, 256, 20, 20), filters=128, size=1, stride=1),
]
