"""Generate every measured figure in the documentation from `benchmarks/results/*.json`.

In README.md and `docs/`, it replaces the text between `<!-- figures: NAME -->` and `<!-- /figures -->`.
It also writes `notebooks/ladder.json` and the chart, `docs/benchmarks.svg`, for which it needs matplotlib.
"""

import functools
import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
CHART = ROOT / "docs" / "benchmarks.svg"
BLOCK = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- /figures -->)", re.DOTALL)
LOSS_THRESHOLD = 0.95  # run-to-run variation is a few percent

# For each table that is shown row by row, the fields and their headings.
GEMM_COLUMNS = "ours_us=Ours, us; baseline_us=cuBLAS, us; tflops=Ours, TFLOP/s; speedup=Speedup"
ATTENTION_SHAPE = "shape=Batch x heads x length x dim"
ATTENTION_SPEEDUPS = "speedup_flash=Speedup over Flash; speedup_cudnn=Over cuDNN"
ROW_CASE = "operation=Operation; dtype=Type; shape=Shape"
ROW_SPEEDUPS = "speedup_torch=Speedup over PyTorch; speedup_compiled=Over `torch.compile`"
COLUMNS = {
    "matmul.square": f"shape=M x N x K; layout=Layout; {GEMM_COLUMNS}",
    "matmul.fp8": f"shape=M x N x K; {GEMM_COLUMNS}",
    "matmul.float32": f"shape=M x N x K; dtype=Type; {GEMM_COLUMNS}; ours_error=Our error; "
    "baseline_error=cuBLAS's error",
    "matmul.epilogue": "shape=M x N x K; ours_us=Ours, us; overhead_percent=Overhead over no epilogue, %; "
    "baseline_us=cuBLAS, us; speedup=Speedup",
    "matmul.schedules": "schedule=Schedule; loader=Loader; tflops=Ours, TFLOP/s; speedup=Speedup",
    "matmul.grouped": "problems=Problems; ours_us=Ours, us; baseline_us=Loop, us; speedup=Speedup; "
    "grouped_mm_us=`torch._grouped_mm`, us",
    "attention.decode": f"{ATTENTION_SHAPE}; cache=KV cache; ours_us=Ours, us; flash_us=Flash, us; "
    f"cudnn_us=cuDNN, us; ours_tb_s=Ours, TB/s; {ATTENTION_SPEEDUPS}",
    "attention.forward": f"{ATTENTION_SHAPE}; causal=Causal; ours_tflops=Ours, TFLOP/s; flash_tflops=Flash; "
    f"cudnn_tflops=cuDNN; {ATTENTION_SPEEDUPS}",
    "rows.bandwidth": f"{ROW_CASE}; ours_tb_s=Ours, TB/s; copy_tb_s=Copy, TB/s; {ROW_SPEEDUPS}",
    "rows.latency": f"{ROW_CASE}; ours_us=Ours, us; torch_us=PyTorch, us; compiled_us=`torch.compile`, us; "
    + ROW_SPEEDUPS,
    "topk.topk": "shape=Shape; k=k; dtype=Type; distribution=Data; ours_us=Ours, us; "
    "baseline_us=PyTorch, us; copy_us=Copy, us; speedup=Speedup",
    "bincount.bincount": "value_count=Values; dtype=Type; bins=Bins; distribution=Distribution; "
    "ours_us=Ours, us; torch_us=PyTorch; cupy_us=CuPy; compiled_us=`torch.compile`; "
    "graph_tb_s=Ours in a graph, TB/s; copy_tb_s=Copy, TB/s; speedup=Speedup",
    "jacobi.jacobi": "shape=Grids; steps=Steps; dtype=Type; ours_ms=Ours, ms; unbatched_ms=Plain; "
    "baseline_ms=Plain, best batch size; compiled_ms=`torch.compile`; copy_tb_s=Copy, TB/s; speedup=Speedup",
    "launch.launches": "launch=Launch; arrays=Arrays; host_us=Host time, us",
    "launch.operations": "operation=Operation; arrays=Arrays; host_us=Host time, us; "
    "with_out_us=With `out=`, us; baseline_us=PyTorch, us",
    "ladder.timeline": "off_us=Not recording, us; on_us=Recording, us; overhead_percent=Overhead, %",
    "startup.startup": "step=Step; best_s=Best, s; worst_s=Worst, s",
    "simulator.plain": "kernel=Kernel; numba_s=Numba's simulator, s; first_s=First launch, s; "
    "speedup=Speedup; later_s=Later launches, s; seed_1_s=With seed 1, s",
    "simulator.scaling": "kernel=Kernel; seed=Seed; blocks_16_s=16 blocks, s; blocks_160_s=160 blocks, s; "
    "blocks_16_mb=16 blocks, peak MB; blocks_160_mb=160 blocks, peak MB",
    "simulator.library": "operation=Operation; problem=Problem; first_cpu_s=First call, CPU s; "
    "second_cpu_s=Second call, CPU s",
}
SWEEPS = "large", "mixed", "small", "skinny", "unaligned"


@functools.cache
def load_tables(benchmark):
    return json.loads((ROOT / "benchmarks" / "results" / f"{benchmark}.json").read_text())["tables"]


def get_table(name):
    """The results for a name such as "matmul.square"."""
    benchmark, table = name.split(".")
    return load_tables(benchmark)[table]


def select_rows(name, **fields):
    return [row for row in get_table(name)["rows"] if fields.items() <= row.items()]


def format_value(value):
    """A table cell. Floats get three significant digits, or all their integer digits."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float() if 0 < value < 1e-3:
            return f"{value:.0e}"
        case float() if abs(value) < 0.1:
            return f"{value:.2g}"
        case float():
            return f"{value:#.3g}" if abs(value) < 99.95 else f"{value:.0f}"
    return str(value)


def format_range(summary, key):
    return f"{format_value(summary[f'min_{key}'])} to {format_value(summary[f'max_{key}'])}"


def format_markdown(headings, rows):
    lines = headings, ["---"] * len(headings), *([*map(format_value, row)] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_rows(columns, rows):
    """A Markdown table with those of `columns` that any row has."""
    fields = dict(column.split("=", 1) for column in columns.split("; "))
    keys = [key for key in fields if any(key in row for row in rows)]
    return format_markdown([fields[key] for key in keys], ([row.get(key) for key in keys] for row in rows))


def describe_environment(environment):
    if "gpu" in environment:
        machine, keys = environment["gpu"], {"driver": "driver", "cuda": "CUDA", "torch": "PyTorch"}
    else:
        machine, keys = f"{environment['core_count']} cores of {environment['cpu']}", {"python": "Python"}
    return ", ".join(
        [machine, *(f"{name} {environment[key]}" for key, name in keys.items() if key in environment)]
    )


def format_source(benchmark):
    """The command and the hardware. Tables are named only if they come from different environments."""
    groups = {}
    for name, table in load_tables(benchmark).items():
        groups.setdefault(describe_environment(table["environment"]), []).append(name)
    arguments = {environment: names if len(groups) > 1 else [] for environment, names in groups.items()}
    return " ".join(
        f"From `{' '.join(['python', f'benchmarks/{benchmark}.py', *names])}`, on {environment}."
        for environment, names in arguments.items()
    )


def format_sweeps():
    """The throughput over each set of GEMM shapes, and every shape that is clearly slower than cuBLAS."""
    summaries = {name: get_table(f"matmul.{name}")["summary"] for name in SWEEPS}
    rows = [
        (
            name,
            each["count"],
            format_range(each, "tflops"),
            format_range(each, "speedup"),
            each.get("mean_speedup"),
        )
        for name, each in summaries.items()
    ]
    ours, baseline = (format_range(summaries["skinny"], key) for key in ("ours_tb_s", "baseline_tb_s"))
    parts = [
        format_markdown(("Set", "Shapes", "Ours, TFLOP/s", "Speedup", "Geometric mean"), rows),
        f"On the skinny shapes, ours reads the weights at {ours} TB/s, and cuBLAS at {baseline} TB/s.",
    ]
    measured = [row | {"set": name} for name in SWEEPS for row in select_rows(f"matmul.{name}")]
    if losses := sorted(
        (row for row in measured if row["speedup"] < LOSS_THRESHOLD), key=lambda row: row["speedup"]
    ):
        parts.append(f"These shapes have a speedup below {LOSS_THRESHOLD}:")
        parts.append(format_rows(f"set=Set; shape=M x N x K; layout=Layout; {GEMM_COLUMNS}", losses))
    return "\n\n".join(parts)


class Comparison(NamedTuple):
    """The speedups over one baseline, across all the cases of a workload."""

    workload: str
    page: str
    baseline: str
    case_count: int
    worst: float
    mean: float | None
    best: float


def make_comparison(workload, page, baseline, speedups):
    mean = statistics.geometric_mean(speedups)
    return Comparison(workload, page, baseline, len(speedups), min(speedups), mean, max(speedups))


def get_speedups(name, key="speedup", **fields):
    return [row[key] for row in select_rows(name, **fields)]


def get_launch_time(launch):
    return select_rows("launch.launches", launch=launch, arrays="torch")[0]["host_us"]


def make_comparisons():
    """Each workload against its main baselines, over all the cases of its table."""
    page = "kernels/matmul.md#speed"
    yield make_comparison("`matmul`, bf16, square", page, "cuBLAS", get_speedups("matmul.square"))
    for name in SWEEPS:
        summary = get_table(f"matmul.{name}")["summary"]
        values = map(summary.get, ("count", "min_speedup", "mean_speedup", "max_speedup"))
        yield Comparison(f"`matmul`, bf16, {name}", page, "cuBLAS", *values)
    for name, dtype in (("fp8", "fp8"), ("float32", "float32"), ("float32", "tf32")):
        yield make_comparison(
            f"`matmul`, {dtype}", page, "cuBLAS", get_speedups(f"matmul.{name}", dtype=dtype)
        )
    yield make_comparison("`matmul`, bias and GELU", page, "cuBLAS", get_speedups("matmul.epilogue"))
    yield make_comparison("`grouped_matmul`", page, "cuBLAS loop", get_speedups("matmul.grouped"))
    for workload, table in (("`attention`", "forward"), ("`decode_attention`", "decode")):
        for baseline, key in (("FlashAttention", "speedup_flash"), ("cuDNN", "speedup_cudnn")):
            speedups = get_speedups(f"attention.{table}", key)
            yield make_comparison(workload, "kernels/attention.md#speed", baseline, speedups)
    for operation in ("softmax", "rms_norm", "cross_entropy"):
        for baseline, key in (("PyTorch", "speedup_torch"), ("`torch.compile`", "speedup_compiled")):
            tables = (
                get_speedups(f"rows.{table}", key, operation=operation) for table in ("bandwidth", "latency")
            )
            speedups = [speedup for table in tables for speedup in table]
            yield make_comparison(f"`{operation}`", "kernels/rows.md#speed", baseline, speedups)
    for name, baseline in (("topk", "PyTorch"), ("bincount", "PyTorch or CuPy"), ("jacobi", "plain Numba")):
        yield make_comparison(
            f"`{name}`", f"kernels/{name}.md#speed", baseline, get_speedups(f"{name}.{name}")
        )
    speedup = get_launch_time("Triton") / get_launch_time("nh.launcher")
    yield make_comparison("Host time of `nh.launcher`", "#host-time", "Triton", [speedup])
    rows = select_rows("launch.operations")
    speedups = [row["baseline_us"] / row["host_us"] for row in rows if "baseline_us" in row]
    yield make_comparison("Host time of `nh.kernels`", "#host-time", "PyTorch", speedups)


def format_overview():
    return format_markdown(
        ("Workload", "Baseline", "Cases", "Worst", "Geometric mean", "Best"),
        ((f"[{workload}]({page})", *others) for workload, page, *others in make_comparisons()),
    )


def format_headline():
    """The README's table."""

    def format_row(name, **fields):
        return {key: format_value(value) for key, value in select_rows(name, **fields)[0].items()}

    gemm_4k, gemm_8k = (
        format_row("matmul.square", shape=f"{n} x {n} x {n}", layout="a @ b") for n in (4096, 8192)
    )
    mixed, small = (get_table(f"matmul.{name}")["summary"] for name in ("mixed", "small"))
    forward = format_row("attention.forward", shape="2 x 16/16 x 8192 x 128", causal=False)
    decode = format_row("attention.decode", shape="1 x 64/8 x 8192 x 128", cache="in L2")
    softmax = format_row("rows.bandwidth", operation="softmax", dtype="float32", shape="2048 x 131072")
    topk = format_row("topk.topk", shape="8 x 131072", k=50, dtype="float32", distribution="normal")
    jacobi = format_row("jacobi.jacobi", shape="64 x 512 x 512", steps=1000, dtype="float32")
    launcher, triton, standard = (
        format_value(get_launch_time(launch))
        for launch in ("nh.launcher", "Triton", "Numba's standard launch")
    )
    plain, simulated = get_speedups("simulator.plain"), format_row("simulator.library", operation="matmul")
    slowest_launch = format_value(max(row["first_s"] for row in select_rows("simulator.plain")))
    rows = [
        (
            "`matmul`, bf16, M = N = K = 4096 and 8192",
            f"{gemm_4k['tflops']} and {gemm_8k['tflops']} TFLOP/s",
            f"{gemm_4k['speedup']}x and {gemm_8k['speedup']}x cuBLAS",
        ),
        *(
            (
                f"`matmul`, bf16, {summary['count']} {name} shapes",
                f"{format_range(summary, 'tflops')} TFLOP/s",
                f"{summary['mean_speedup']:.2f}x cuBLAS on average; {summary['min_speedup']:.2f}x at worst",
            )
            for name, summary in (("random", mixed), ("small random", small))
        ),
        (
            "`attention`, 8192 tokens",
            f"{forward['ours_tflops']} TFLOP/s",
            f"{forward['speedup_cudnn']}x cuDNN, {forward['speedup_flash']}x PyTorch's FlashAttention",
        ),
        (
            "`decode_attention`, one KV cache of 8192 tokens, in L2",
            f"{decode['ours_us']} us",
            f"{decode['speedup_cudnn']}x cuDNN",
        ),
        (
            "`softmax`, float32, 2048 x 131072",
            f"{softmax['ours_tb_s']} TB/s",
            f"{softmax['speedup_torch']}x PyTorch, {softmax['speedup_compiled']}x `torch.compile`",
        ),
        ("`topk`, 50 of 8 x 131072", f"{topk['ours_us']} us", f"{topk['speedup']}x PyTorch"),
        (
            "`jacobi`, 64 grids of 512 x 512, 1000 steps",
            f"{jacobi['ours_ms']} ms",
            f"{jacobi['speedup']}x a plain Numba kernel",
        ),
        (
            "Host time of a launch with `nh.launcher`",
            f"{launcher} us",
            f"Triton takes {triton} us, and Numba's standard launch {standard} us",
        ),
        (
            "Simulator, on a CPU: plain Numba kernels, with none of our instructions",
            f"{slowest_launch} s or less for 4096 threads",
            f"{min(plain):.0f}x to {max(plain):.0f}x Numba's simulator",
        ),
        (
            f"Simulator, on a CPU: `matmul`, {simulated['problem']}, with TMA and `wgmma`",
            f"{simulated['first_cpu_s']} s",
            "Numba's simulator cannot run it",
        ),
    ]
    return format_markdown(("Workload", "Ours", "Against the baseline"), rows)


def format_block(name):
    """The Markdown for the marker `<!-- figures: name -->`."""
    if name in COLUMNS:
        return format_rows(COLUMNS[name], get_table(name)["rows"])
    if name.endswith(".source"):
        return format_source(name.removesuffix(".source"))
    return {"headline": format_headline, "overview": format_overview, "matmul.sweeps": format_sweeps}[name]()


def generate_texts():
    """The up-to-date contents of each text file that has figures, by path."""
    steps = get_table("ladder.steps")
    ladder = {
        "shares": {row["step"]: row["speedup"] for row in steps["rows"]},
        "gpu": steps["environment"]["gpu"],
    }
    texts = {ROOT / "notebooks" / "ladder.json": json.dumps(ladder, indent=2) + "\n"}
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        text = path.read_text(encoding="utf-8")
        text, count = BLOCK.subn(lambda match: f"{match[1]}\n{format_block(match[2])}\n\n{match[3]}", text)
        if count:
            texts[path] = text
    return texts


def describe_chart():
    """The chart's data as text. It goes into the SVG, whose other bytes vary with matplotlib's version."""
    return "; ".join(
        " ".join(map(format_value, (each.workload, each.baseline, each.worst, each.mean, each.best)))
        for each in make_comparisons()
    )


def draw_chart():
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "chart"})  # reproducible
    comparisons = list(make_comparisons())
    figure, axes = plt.subplots(figsize=(9, 1 + 0.25 * len(comparisons)), layout="constrained")
    for y, each in enumerate(comparisons):
        for limit, color in ((max, "#3b75af"), (min, "#d1400f")):  # the parts above and below 1
            axes.plot([limit(each.worst, 1), limit(each.best, 1)], [y, y], color, lw=7, solid_capstyle="butt")
        if each.mean:
            axes.plot(each.mean, y, "o", color="black", markersize=3.5)
    labels = [f"{each.workload} vs {each.baseline}".replace("`", "") for each in comparisons]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(comparisons) - 0.3, -0.7))
    axes.set_xlabel("Speedup over the baseline: worst to best case, and geometric mean")
    axes.set_xticks(ticks := (0.5, 1, 2, 4, 8, 16), [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels)
    axes.grid(color="0.92")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Description": describe_chart()})


if __name__ == "__main__":
    for path, text in generate_texts().items():
        path.write_text(text, encoding="utf-8")
    draw_chart()
