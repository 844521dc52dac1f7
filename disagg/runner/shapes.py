"""The few batch shapes that are captured as CUDA graphs. A batch is padded to the first that holds it."""

from disagg.protocol.step import DRAFT_ROWS
from disagg.runner.rows import Shape

# A larger batch needs no graph: the GPU is busy for longer than Python takes to launch the kernels.
_PREFILL_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


def smallest_holding(shapes: list[Shape], exact: Shape) -> Shape | None:
    return next((shape for shape in shapes if shape.holds(exact)), None)


def graph_shapes(max_num_seqs: int, max_rows: int) -> list[Shape]:
    """Returns the shapes to capture, sorted so that the first that holds a batch pads it least."""
    counts = [1]
    while counts[-1] < max_num_seqs:
        last = counts[-1]
        # At most four sizes for each doubling.
        step = last if last < 8 else max(8, 1 << last.bit_length() - 3)
        counts.append(min(last + step, max_num_seqs))
    shapes = {Shape(1, count, count, count, False) for count in counts}
    for rows in _PREFILL_ROWS:
        for count in (8, 64, max_num_seqs):
            sequences = min(count, rows, max_num_seqs)
            shapes.add(Shape(rows, rows, sequences, min(rows, max(sequences, DRAFT_ROWS)), True))
        if rows >= max_rows:
            break
    return sorted(shapes)
