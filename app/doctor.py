"""The command `doctor`."""

from argparse import Namespace
from dataclasses import asdict, dataclass
from typing import Any

from kimi_k3.app.flags import add_command, add_load_options, flag, load_options, print_json, print_rows
from kimi_k3.app.weights import print_survey
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.ways import describe_ways
from kimi_k3.experiments.doctor.installation import Installation, inspect_installation
from kimi_k3.experiments.doctor.known_answer import (
    NEXT_ID,
    PROMPT,
    PROMPT_IDS,
    KnownAnswer,
    check_known_answer,
    require_known,
)
from kimi_k3.experiments.doctor.layer_check import LayerCheck
from kimi_k3.experiments.doctor.selfcheck import MEASURES, Check, check_paths
from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.offload import installed_layers, load
from kimi_k3.offload.checkpoint.first_layers import the_first
from kimi_k3.offload.checkpoint.folder import read_config
from kimi_k3.offload.checkpoint.places import find_folders
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.installer.survey import Survey, survey
from kimi_k3.offload.machine.hardware import describe
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.memory.plan import Plan


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "doctor", doctor)
    flag(parser, "model", "check this model's files and show its memory plan, in place of the numeric paths")
    flag(parser, "deep", "with --model, read every byte and compare it with its hash", action="store_true")
    known = "with --model, hold the real K3 to published figures after each layer, and to a published next token"
    flag(parser, "known_answer", known, action="store_true")
    flag(
        parser, "layers", "with --model, only the first N layers (default: those that are there)", type=int, metavar="N"
    )
    add_load_options(parser, backbone="int8", without=("adapter",))


def doctor(args: Namespace) -> int:
    """Describe this machine, and check every numeric path on it; or check a model's files."""
    if args.model is not None:
        return _check_model(args)
    of_model = {"deep": args.deep, "known_answer": args.known_answer, "layers": args.layers is not None}
    if given := [name for name, is_given in of_model.items() if is_given]:
        raise K3Error(f"--{given[0]} checks a model's files. Add --model.")
    found, checks = inspect_installation(args.device, args.device_memory), []
    if not args.json:
        _print_installation(found)
    for check in check_paths(args.device, found.kernels):
        checks.append(check)
        if not args.json:
            _print_check(check)
    failed = sum(not check.passed for check in checks)
    if args.json:
        print_json(asdict(found) | {"checks": checks, "passed": not failed})
    elif failed:
        print(f"\n{failed} of {len(checks)} paths failed. Do not trust their results on this machine.")
    else:
        print(f"\nAll {len(checks)} paths agree with the stored outputs.")
    return int(failed > 0)


@dataclass
class _Outlook:
    """What opening a model shows."""

    plan: Plan | None = None
    copy_bytes: int | None = None  # of its rounded copy, that are still to be built
    problem: str | None = None


def _check_model(args: Namespace) -> int:
    folder = find_folders(args.model)[0]
    if args.known_answer and (folder / "config.json").exists():
        require_known(read_config(folder), folder)  # now, since --deep takes hours
    found = survey(args.model, args.deep)
    layers = _layers_at_hand(args.model) if args.layers is None else args.layers
    can_open = layers is not None or not found.missing
    outlook = _look_out(args, found, layers) if can_open else _Outlook()
    if not args.json:
        _print_files(args, found, outlook)
    is_sound = can_open and not (found.damaged or outlook.problem)
    answer = _check_answer(args, layers) if is_sound and args.known_answer else None
    lacks_files = bool(found.missing) and args.layers is None  # the layers that were asked for have opened
    passed = is_sound and not lacks_files and (answer is None or answer.passed)
    if args.json:
        copy_bytes = outlook.copy_bytes
        missing = {f"{name}_missing_bytes": copy_bytes and copy_bytes * (name == args.backbone) for name in ROUNDINGS}
        described = {"plan": outlook.plan and str(outlook.plan), **missing, "problem": outlook.problem}
        print_json(asdict(found) | described | {"passed": passed, "known_answer": answer})
    return int(not passed)


def _layers_at_hand(model: str) -> int | None:
    """None for a whole model, and for one of which nothing can run. Opening it tells what is wrong."""
    try:
        return installed_layers(model) or None
    except K3Error:
        return None


def _look_out(args: Namespace, found: Survey, layers: int | None) -> _Outlook:
    """Damaged files of the rounded copy are added to `found`."""
    outlook = _Outlook()
    try:
        with load(args.model, progress=False, layers=layers, **load_options(args)) as model:
            _, outlook.plan = model.runtime.outlook()
            copy = model.runtime.rounded_copy
            outlook.copy_bytes = copy.missing_bytes() if copy else 0
            if bad := list(map(str, copy.damaged(Terminal(quiet=False)))) if copy else []:
                found.damaged += bad
                cure = f"The {args.backbone} copy's damaged files are rebuilt when they are next read."
                found.cure = found.cure or cure
    except K3Error as error:
        outlook.problem = str(error)
    return outlook


def _print_files(args: Namespace, found: Survey, outlook: _Outlook) -> None:
    print_survey(found)
    rows = {
        "Problem": outlook.problem,
        "Bytes": args.deep and not found.damaged and "all match their hashes",
        f"{args.backbone} copy": outlook.copy_bytes and f"{format_size(outlook.copy_bytes)} will be built on first use",
    }
    print_rows(rows)
    if outlook.plan:
        print(outlook.plan)


def _check_answer(args: Namespace, layers: int | None) -> KnownAnswer:
    """On the released bytes: one pass, and no rounded copy to build. A bar would garble the layers' lines."""
    with load(
        args.model, layers=layers, backbone="original", progress=args.json, **load_options(args, "backbone")
    ) as model:
        if args.json:
            return check_known_answer(model)
        print(
            f"\nStandard deviations of the running sum, beside those of heyobi/LazyLora ({model.variant})", flush=True
        )
        answer = check_known_answer(model, _print_layer)
    _print_answer(answer)
    return answer


def _print_layer(check: LayerCheck) -> None:
    verdict = "ok" if check.passed else "OFF"
    change = check.deviation / check.published_deviation - 1
    sizes = f"{check.deviation:9.5f} for {check.published_deviation:7.4f}{change:+8.1%}"
    experts = f"   {check.experts} experts for {check.published_experts}" * bool(check.published_experts)
    print(f"  {verdict:<5}{check.place:<14}{sizes}{experts}", flush=True)


def _print_answer(answer: KnownAnswer) -> None:
    if answer.prompt_ids:
        best = zip(answer.best_ids, answer.best_texts, answer.probabilities, strict=True)
        shown = ", ".join(f"{token} {text!r} {share:.3f}" for token, text, share in best)
        prompt = f"{PROMPT!r} is {answer.prompt_ids}; expected {PROMPT_IDS}"
        print_rows({"Prompt": prompt, "Next token": f"{shown}; expected {NEXT_ID}"})
    matches = "matches" if answer.prompt_ids else f"matches in {the_first(len(answer.layers) - 1)}; no more was run"
    differs = f"DOES NOT MATCH, first at {answer.first_off}. Check the files with --deep."
    print_rows({"Known answer": matches if answer.passed else differs})


def _print_installation(found: Installation) -> None:
    free, total = format_size(found.available_bytes), format_size(found.hardware["memory_bytes"])
    reads = "uncached" if found.uncached_reads else "only cached"
    rows = {
        "Machine": describe(found.hardware),
        "Back end": found.backend,
        "Kernels": ", ".join(found.kernels),
        "Memory": f"{free} free of {total}; --memory is {format_size(found.budget_bytes)}",
        "GPU": found.device_budget_bytes and f"--device_memory is {format_size(found.device_budget_bytes)}",
        "Disk": f"{format_size(found.free_disk_bytes)} free in {found.home}; {reads} reads",
        "Ways": found.ways and f"floors of a K3 token from host memory, the fastest first. {describe_ways(found.ways)}",
    }
    print_rows(rows)
    limits = "; ".join(f"{name}: {measure.__name__} within {limit:g}" for name, (measure, limit) in MEASURES.items())
    print(f"\nErrors in k3-nano's logits ({limits})", flush=True)


def _print_check(check: Check) -> None:
    outcome = check.problem or f"prompt {check.prompt_error:.1e}, decoding {check.decoding_error:.1e}"
    verdict = "ok" if check.passed else "FAILED"
    print(f"  {verdict:<8}{check.kernels:<12}{check.numerics:<8}{check.backbone:<10}{outcome}", flush=True)
