"""The command `bench`."""

import sys
from argparse import Namespace
from typing import Any

from kimi_k3.app import bench_paths, flags
from kimi_k3.app.flags import add_command, flag, load_options, print_json, print_rows
from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import decoding, synthetic
from kimi_k3.experiments.bench.batches import BatchTime, bench_batches
from kimi_k3.experiments.bench.context import bench_context
from kimi_k3.experiments.bench.drafts import bench_drafts
from kimi_k3.experiments.bench.gradients import bench_gradients
from kimi_k3.experiments.bench.matmul import MANY, bench_matmul
from kimi_k3.experiments.bench.passes import WORKS, PassTime, bench_passes
from kimi_k3.experiments.bench.release_folder import write_checkpoint
from kimi_k3.experiments.bench.sharing import bench_sharing
from kimi_k3.experiments.bench.sweep import bench_sweep
from kimi_k3.experiments.bench.ways import describe_ways
from kimi_k3.offload.backends import PLAIN_JAX, choose_backend
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hardware import describe, hardware

Shown = tuple[Any, dict[str, Any]]  # a benchmark's result for --json, and its rows for the terminal

TOKENS = 4  # to decode, and in the prompt
ALONE = ("paths", "batch", "train", "drafts", "write_slice")  # the modes that go with no other
PROFILED = 12  # programs that a profile names
MODES = ("sweep", "together", "context", "gradients", "matmul", "passes", "all", *ALONE)


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "bench", bench)
    flag(parser, "model", "a real checkpoint (default: a synthetic K3 of full size, on 12 GB of disk)")
    flag(parser, "layers", "only the first N layers, for a quick run", type=int, metavar="N")
    flag(parser, "tokens", "decoding steps to time", type=int, default=TOKENS, metavar="N")
    flag(parser, "prompt_tokens", "the prompt's length", type=int, default=TOKENS, metavar="N")
    flag(parser, "from_memory", "serve the synthetic experts from host memory, not the disk", action="store_true")
    flag(parser, "sweep", "time a sweep over N documents of --prompt_tokens, not decoding", type=int, metavar="N")
    flag(parser, "together", "compare N requests at once, and a draft of N, with one", type=int, metavar="N")
    steps = "time a step of so many sequences on nine layers, and project it to all"
    flag(parser, "batch", steps, type=flags.integers, metavar="32,256")
    shared = "with --batch: share the sequences with this arm, and sample their tokens; may be repeated"
    flag(parser, "arm", shared, action="append", metavar="TERMS")
    tried = "with --batch: time each of these shares for the CPU, by number"
    flag(parser, "shares", tried, type=flags.numbers, metavar="0.3,0.4")
    flag(parser, "context", "time each kind of attention at N positions, and on --prompt_tokens", type=int, metavar="N")
    flag(parser, "gradients", "time captures and gradients for N tokens beside a forward pass", type=int, metavar="N")
    step = "time a step of `train` of N tokens on nine layers, and project it to all; with --arm, of --distill"
    flag(parser, "train", step, type=int, metavar="N")
    flag(parser, "matmul", "time the CPU's matrix products alone, in place of a model", action="store_true")
    kinds = f"time kinds of pass with every weight in memory, and profile them: all, or some of {','.join(WORKS)}"
    flag(parser, "passes", kinds, nargs="?", const=",".join(WORKS), metavar="KINDS")
    flag(parser, "all", "time decoding from the disk, and then --matmul and --passes", action="store_true")
    flag(parser, "drafts", "count and time the drafts of --draft ngram on k3-nano", action="store_true")
    flag(parser, "write_slice", "time nothing; write the synthetic slice as a checkpoint of 14 GB", metavar="DIR")
    bench_paths.add_flags(parser)
    flags.add_load_options(parser, backbone="int8", without=("adapter",))
    flags.add_cpu_options(parser)
    flags.add_host_options(parser)


def bench(args: Namespace) -> int:
    """Measure how fast K3 would run on this machine, without its weights."""
    _require_one_benchmark(args)
    if args.model is None and not (args.matmul or args.drafts):
        print("The weights are synthetic: random bytes in K3's shapes.", file=sys.stderr)
    if args.paths is not None:
        return bench_paths.time_paths(args)
    if args.all:
        _all(args)
        return 0
    modes = {"passes": _passes, "matmul": _matmul, "sweep": _sweep, "together": _together, "context": _context}
    modes |= {"batch": _batch, "gradients": _gradients, "train": _train, "drafts": _drafts, "write_slice": _write_slice}
    mode = next((mode for name, mode in modes.items() if _is_given(args, name)), _decoding)
    result, rows = mode(args)
    print_json(result) if args.json else print_rows(rows)
    return 0


def _is_given(args: Namespace, name: str) -> bool:
    value = getattr(args, name)
    return value is not None and value is not False


def _require_one_benchmark(args: Namespace) -> None:
    given = [name for name in MODES if _is_given(args, name)]
    if given[1:] and given[-1] in ALONE:
        raise K3Error(f"--{given[-1]} and --{given[0]} are different benchmarks. Give one.")
    for name in bench_paths.OPTIONS:
        if _is_given(args, name) and args.paths is None:
            raise K3Error(f"--{name} belongs to --paths. Give that too.")
    if args.batch is None and (args.shares or (args.arm and args.train is None)):
        raise K3Error(f"--{'shares' if args.shares else 'arm'} belongs to --batch. Give that too.")
    for name in ("tokens", "prompt_tokens"):
        if args.paths is not None and getattr(args, name) != TOKENS:
            raise K3Error(f"With --paths, --sizes sets the amount of work. Leave out --{name}.")
    for name in ("model", "layers", "from_memory"):
        if _is_given(args, name) and given in (["drafts"], ["write_slice"]):
            raise K3Error(f"--{given[0]} has a model of its own. Leave out --{name}.")
    single = [name for name in given if name not in ("sweep", "together")]
    if single and (args.coordinator or args.devices != 1):
        raise K3Error(f"--{single[0]} times one device. Leave out --coordinator and --devices.")
    chosen = [
        name
        for name in ("sweep", "together", "context", "gradients", "batch", "train")
        if getattr(args, name) is not None
    ]
    if args.model and chosen and not args.matmul:
        raise K3Error(f"--{chosen[0]} times synthetic weights. Leave out --model.")
    if (args.all or args.passes is not None) and (others := chosen + ["matmul"] * args.matmul):
        raise K3Error(f"--{'all' if args.all else 'passes'} and --{others[0]} are different benchmarks. Give one.")


def _all(args: Namespace) -> None:
    """`--model` and the budget are for decoding, which comes first so that its peak memory is its own."""
    in_memory = Namespace(**vars(args) | {"model": None, "memory": None, "expert_cache": None})
    results = {}
    for name, mode, own in (("decoding", _decoding, args), ("matmul", _matmul, args), ("passes", _passes, in_memory)):
        results[name], rows = mode(own)
        if not args.json:
            print_rows(rows)
            print()
    if args.json:
        print_json(results)


def _passes(args: Namespace) -> Shown:
    works = list(WORKS) if args.passes is None else [name.strip().lower() for name in args.passes.split(",")]
    result = bench_passes(args.model, works, **load_options(args, "numerics"))
    variant, token = result.variant, result.passes.get("token")
    rows = {
        "Model": f"{'the synthetic slice' if result.synthetic else args.model}, all in memory",
        "Variant": f"{variant.backbone} backbone, top-{variant.top_k}, {variant.kernels} kernels on {variant.device}",
        "Machine": f"{describe(result.hardware)}; {result.threads} threads",
        "Memory": f"{format_size(result.memory_bytes_per_second)}/s",
    }
    for name, own in result.passes.items():
        tokens = f"; {own.seconds / token.seconds:.3g} tokens' time" if token and own is not token else ""
        figures = f"{own.seconds:.3g} s{_over_floor(own.seconds, own.floor_seconds)}{tokens}"
        rows[name.capitalize()] = f"{own.title}, {own.numerics}: {figures}\n{'':13}{_profile(own)}"
    return result, rows


def _over_floor(seconds: float, floor: float | None) -> str:
    return f", {seconds / floor:.2f} times its floor" if floor else ""


def _profile(own: PassTime) -> str:
    total = sum(stage.seconds for stage in own.profile.values())
    shares = {name: stage.seconds / total for name, stage in own.profile.items()}
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.01)


def _decoding(args: Namespace) -> Shown:
    sizes = {name: getattr(args, name) for name in ("layers", "tokens", "prompt_tokens", "from_memory")}
    result = decoding.bench(args.model, **sizes, **load_options(args))
    (fastest, slowest), floor = result.seconds_per_token_range, result.floor_seconds_per_token
    rates = {name: getattr(result, f"{name}_bytes_per_second") for name in ("disk", "memory", "link")}
    read, necessary = format_size(result.disk_bytes_per_token), format_size(result.necessary_disk_bytes_per_token)
    rows = {
        "Model": f"{'synthetic weights' if result.synthetic else args.model}, {result.layers} layers",
        "Variant": result.variant,
        "Machine": describe(result.hardware),
        "Best rates": ", ".join(f"{name} {format_size(rate)}/s" for name, rate in rates.items() if rate),
        "Prompt": f"{result.prefill_seconds:.3g} s for {result.prompt_tokens} tokens"
        + _over_floor(result.prefill_seconds, result.floor_prefill_seconds),
        "Token": f"{result.seconds_per_token:.3g} s (median of {result.tokens}; {fastest:.3g} to {slowest:.3g})",
        "Floor": f"{floor:.3g} s; a token takes {result.seconds_per_token / floor:.2f} times that",
        "Read": f"{read} a token; {necessary} necessary",
        "Peak memory": f"{format_size(result.peak_rss_bytes)} of {format_size(result.budget_bytes)}",
    }
    if result.device_budget_bytes and result.peak_device_bytes:
        copied, needed = format_size(result.link_bytes_per_token), format_size(result.necessary_link_bytes_per_token)
        rows["Copied"] = f"{copied} a token; {needed} necessary"
        rows["GPU"] = f"{format_size(result.peak_device_bytes)} of arrays in {format_size(result.device_budget_bytes)}"
    return result, rows | {"Ways": result.ways and f"floors, the fastest first. {describe_ways(result.ways)}"}


def _sweep(args: Namespace) -> Shown:
    result = bench_sweep(args.sweep, args.prompt_tokens, layers=args.layers, **load_options(args, "backbone"))
    return result, {
        "Pass": f"{result.tokens:,} tokens, {result.numerics}, original backbone, weights in host memory",
        "Machine": describe(result.hardware),
        "Layers": ", ".join(f"{seconds:.3g}" for seconds in result.layer_seconds) + " s",
        "Head": f"{result.head_seconds:.3g} s",
        "Projection": f"{result.projected_seconds:.0f} s for all layers",
    }


def _together(args: Namespace) -> Shown:
    result = bench_sharing(args.together, layers=args.layers, **load_options(args))
    rows, alone = {"Machine": describe(result.hardware)}, result.seconds_per_token["alone"]
    for name, seconds in result.seconds_per_token.items():
        pace = f"{seconds:.3g} s a token, {alone / seconds:.2f} times as fast"
        rows[name.capitalize()] = f"{pace}; {result.passes[name]} passes"
    rows["Tokens"] = "the same" if result.same_tokens else "DIFFER"
    return result, rows | {"Peak memory": format_size(result.peak_rss_bytes)}


def _batch(args: Namespace) -> Shown:
    if args.top_k is not None or args.policy is not None or args.prompt_tokens != TOKENS:
        raise K3Error("With --batch, each prompt is one token and --arm gives other routing. Leave out the rest.")
    result = bench_batches(
        args.batch,
        arms=args.arm or (),
        shares=args.shares or (),
        steps=args.tokens,
        layers=args.layers,
        from_memory=args.from_memory,
        **load_options(args, "top_k", "policy"),
    )
    rates = ", ".join(f"{name} {format_size(rate)}/s" for name, rate in result.bytes_per_second.items())
    rows = {"Model": result.model, "Variant": result.variant, "Arms": "; ".join(result.arms)}
    rows |= {"Machine": describe(result.hardware), "Best rates": rates}
    for batch in result.batches:
        rows[f"{batch.sequences:,}" + f", {batch.cpu_experts:.3g}" * bool(args.shares)] = _describe_batch(batch)
    return result, rows


def _describe_batch(batch: BatchTime) -> str:
    floor = max(batch.bytes_floor_seconds, batch.arithmetic_floor_seconds or 0)
    moved = {"read": batch.disk_bytes, "of weights copied": batch.link_bytes, "of state": batch.state_link_bytes}
    sizes = [f"{format_size(size)} {name}" for name, size in moved.items() if size]
    sizes += [f"{batch.in_host:,} states in host memory"] * bool(batch.in_host)
    return (
        f"{batch.step_seconds:.3g} s a step{_over_floor(batch.step_seconds, floor)}, "
        f"planned {batch.planned_seconds:.3g} s; "
        f"projected to all layers, {batch.projected_tokens_per_second:.3g} tokens a second\n"
        f"{'':13}{batch.experts_a_layer:.0f} experts a layer, {', '.join(sizes)}"
    )


def _context(args: Namespace) -> Shown:
    result = bench_context(args.context, args.prompt_tokens, **load_options(args, "top_k", "policy"))
    rows = {"Machine": describe(result.hardware)}
    for name, layer in result.layers.items():
        state, peak = format_size(layer.state_bytes), format_size(layer.peak_device_bytes or layer.peak_rss_bytes)
        rows[name] = f"prompt {layer.prompt_seconds:.3g} s, step {layer.step_seconds:.3g} s, state {state}, peak {peak}"
    return result, rows


def _train(args: Namespace) -> Shown:
    from kimi_k3.experiments.bench.training import bench_training  # optax is slow to import

    result = bench_training(args.train, layers=args.layers, arm=args.arm and ",".join(args.arm), **load_options(args))
    slowest = sorted(result.profile.items(), key=lambda item: -item[1].seconds)[:PROFILED]
    rows = {
        "Variant": result.variant,
        "A step": f"{result.seconds:.3g} s for {result.tokens:,} tokens and {result.layers} layers",
        "Waves": result.waves,
        "A layer": f"{result.up_seconds:.3g} s up, {result.down_seconds:.3g} s down",
        "Beside": f"{result.head_seconds:.3g} s for the head, {result.other_seconds:.3g} s outside the passes",
        "Projected": f"{result.projected_rate:,.1f} tokens/s on K3",
        "Kept": f"{format_size(result.projected_kept_bytes)} a token on K3, in host memory",
        "Profile": ", ".join(f"{name} {stage.seconds:.3g} s" for name, stage in slowest),
    }
    return result, rows


def _gradients(args: Namespace) -> Shown:
    result = bench_gradients(args.gradients, **load_options(args))
    rows = {"Model": f"the synthetic slice, {result.tokens:,} tokens", "Variant": result.variant}
    rows["Machine"], forward = describe(result.hardware), result.costs["forward"]
    for name, cost in result.costs.items():
        rows[name.capitalize()] = (
            f"{cost.seconds:.3g} s ({cost.ratio:.2f}x), {format_size(cost.disk_bytes)} "
            f"({cost.disk_bytes / forward.disk_bytes:.2f}x). Projected to K3: {cost.projected_seconds:,.0f} s, "
            f"{format_size(cost.projected_bytes)}"
        )
    return result, rows | {"Peak memory": f"{format_size(result.peak_rss_bytes)} of {format_size(result.budget_bytes)}"}


def _drafts(args: Namespace) -> Shown:
    results = {f"{domain} at {temperature:g}": figures for (domain, temperature), figures in bench_drafts().items()}
    rows = {"Model": "k3-nano, by domain and temperature", "Machine": describe(hardware())}
    for name, figures in results.items():
        rows[name.capitalize()] = (
            f"{figures.right} of {figures.proposed} proposed correctly; {figures.accepted} of {figures.drafted} drafts "
            f"accepted; {figures.seconds / figures.plain_seconds:.2f} of the time without drafts"
        )
    return {"hardware": hardware(), "drafts": results}, rows


def _write_slice(args: Namespace) -> Shown:
    folder = user_path(args.write_slice)
    size = write_checkpoint(synthetic.SLICE, folder)
    return {"folder": str(folder), "bytes": size}, {"Written": f"{format_size(size)} in {folder}"}


def _matmul(args: Namespace) -> Shown:
    """The best kernels, and then any other instruction set that this CPU could decode on."""
    best = PLAIN_JAX if args.kernels == "jax" else choose_backend("cpu")
    kernels = best.name
    threads = limits.limit_threads(args.threads)
    results = {backend.name: bench_matmul(backend) for backend in (best, *best.alternatives())}
    rows = {"Kernels": f"{' and '.join(results)}, on random weights; {threads} threads"}
    for name, formats in results.items():
        for result in formats:
            rows[result.format if name == kernels else f"{name} {result.format}"] = (
                f"one row: {result.one_row_bytes_per_second / 1e9:5.1f} GB/s, "
                f"{result.one_row_share_of_memory_rate:.2f} of the memory's rate "
                f"(approx {result.one_row_approx_share_of_memory_rate:.2f}).  "
                f"{MANY} rows: {result.many_rows_flops / 1e9:4.0f} GFLOP/s, "
                f"{result.many_rows_share_of_xla:.2f} of XLA's float32 "
                f"(approx {result.many_rows_approx_flops / 1e9:.0f} GFLOP/s)."
            )
    return {"hardware": hardware(), "kernels": kernels, "formats": results.pop(kernels), "others": results}, rows
