from disagg.bench.step_profile import kernel_table


def launch(name, grid, start, end):
    return {"cat": "kernel", "name": name, "ts": start, "dur": end - start, "args": {"grid": grid}}


def test_a_kernel_that_starts_early_is_charged_from_the_end_of_the_one_before_it():
    events = [
        launch("_product", [8, 1, 1], 1, 12),
        launch("_normalize", [1, 1, 1], 0, 2),
        {"cat": "gpu_memcpy", "name": "download", "ts": 12, "dur": 5},
        launch("_normalize", [1, 1, 1], 100, 104),
        launch("_product", [8, 1, 1], 101, 118),
    ]
    table = kernel_table("decode", events, steps=2)
    product, normalize = zip(*(column.cells for column in table.columns), strict=True)
    assert product == ("_product", "8 x 1 x 1", "1", "12.0", "12")
    assert normalize == ("_normalize", "1 x 1 x 1", "1", "3.0", "3")
    assert table.caption == "2 kernels, 15 µs"
