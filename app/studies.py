"""The commands `ablate`, `verify`, `routing`, `capture`, `attribute`, `train`, `report` and `prune`."""

import dataclasses
from argparse import SUPPRESS, Namespace
from pathlib import Path
from typing import Any

from kimi_k3 import experiments
from kimi_k3.app import flags
from kimi_k3.app.flags import Parser, add_command, flag
from kimi_k3.errors import K3Error
from kimi_k3.experiments.attribution.study import CHECKS
from kimi_k3.experiments.corpus.options import SCORES, SEQ_LEN, Options
from kimi_k3.experiments.routes.masks import CRITERIA
from kimi_k3.experiments.routes.study import MASK_SHARE
from kimi_k3.experiments.sweep.results import Result
from kimi_k3.experiments.sweep.study import DISK_RATE
from kimi_k3.experiments.sweep.terms import GRAMMAR
from kimi_k3.experiments.training import options as training
from kimi_k3.experiments.verification.study import ARMS, SAMPLE_TOKENS
from kimi_k3.offload.api.planning import H100_TFLOPS, PLAN_OPTIONS
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.weight_names import TENSOR_CLASSES

THRESHOLD_MISSED = 1
PLAN_FLAGS = ("plan", "disk_rate", *PLAN_OPTIONS)


def add_commands(commands: Any) -> None:
    parser = _add_study(commands, "ablate", ablate, "all")
    _add_groups(parser)
    add_arms(parser, " (default: the model's, halved down to 1)")
    each = "an arm with these terms in each layer in turn; may be repeated"
    flag(parser, "scan", each, action="append", default=[], metavar="TERMS")
    flag(parser, "scan_layers", "scan groups of N layers", type=int, default=1, metavar="N")
    flags.size_flag(parser, "budget", "from scans of k, propose a k for each layer within these expert bytes a token")
    flag(parser, "generate", "also decode N tokens of a few prompts under every arm", type=int, default=0, metavar="N")
    flags.add_load_options(parser, backbone="original", without=("top_k",))

    parser = _add_study(commands, "verify", verify, f"all, or {SAMPLE_TOKENS} of the bundled sample")
    _add_groups(parser)
    choices = (
        f"{', '.join(ARMS)} (the default), approx+mxfp4, int8:CLASS or mxfp4:CLASS for a class of "
        f"{', '.join(TENSOR_CLASSES)}, int8:each or mxfp4:each"
    )
    terms = "terms as for `ablate --arm` together make one more arm; may be repeated"
    flag(parser, "arms", f"comma-separated: {choices}; {terms}", action="append", metavar="LIST")
    parser.add_argument("--arm", action="append", dest="arms", help=SUPPRESS)
    theirs = (
        "compare with another engine's logits or final hidden states: a safetensors, .npy or .npz file, "
        "llama.cpp's --kl-divergence-base file, or a folder of contexts"
    )
    flag(parser, "against", theirs, type=Path, metavar="PATH")
    flag(parser, "max_kl", "exit with status 1 if an arm's mean KL is above this", type=float, metavar="NATS")
    flag(parser, "min_top1", "exit with status 1 if an arm's top-1 agreement is lower", type=float, metavar="SHARE")
    flags.add_load_options(parser, backbone="original", without=("numerics", "backbone"))
    flags.add_cpu_options(parser)

    parser = _add_study(commands, "routing", routing, "all", scored=False)
    given = "analyse this trace, or the routed experts that vLLM or SGLang returned for --model, and run no model"
    flag(parser, "trace", given, type=Path, metavar="FILE")
    least = "the least salient share of experts, for mask.json"
    flag(parser, "mask_share", least, type=float, default=MASK_SHARE, metavar="SHARE")
    flag(
        parser,
        "mask_by",
        "the sum of weight times output norm, or REAP's mean of it",
        choices=CRITERIA,
        default=CRITERIA[0],
    )
    flag(parser, "mask_domain", "rank the experts on this domain alone", metavar="NAME")
    _add_layers(parser)
    flags.add_load_options(parser, backbone="original")

    parser = _add_study(commands, "capture", capture, "all", scored=False)
    sites = "what to write, as in mlp_out@3-5,expert_ids; may be repeated"
    flag(parser, "sites", sites, action="append", required=True, metavar="SITES")
    flags.add_positions(parser)
    _add_layers(parser)
    flags.add_load_options(parser, backbone="original")

    parser = _add_study(commands, "attribute", attribute, "all")
    for name, by_id, kind, meaning in (
        ("prompt", "ids", flags.integers, "explain the token after this text, in place of a corpus's loss"),
        ("target", "target_id", int, "that token; mind its leading space"),
        ("versus", "versus_id", int, "explain the target's logit less this token's"),
        ("against", "against_ids", flags.integers, "also patch from this prompt, which has as many tokens"),
    ):
        either = parser.add_mutually_exclusive_group()
        flag(either, name, meaning, metavar="TEXT")
        flag(either, by_id, "the same as token ids", type=kind, dest=name, metavar="N" if kind is int else "1,2,3")
    flag(parser, "checks", "really zero the N largest claims of each kind", type=int, default=CHECKS, metavar="N")
    flags.add_load_options(parser, backbone="original")

    parser = _add_study(commands, "train", train, "all", in_processes=False)
    _add_groups(parser)
    _add_training(parser)
    flags.add_load_options(parser, backbone="original", without=("top_k",))

    parser = add_command(commands, "report", report)
    parser.add_argument("studies", nargs="+", type=Path, metavar="DIR", help="the folders of finished studies")
    flag(parser, "out", "the folder for the page, the figures and the tables", type=Path, required=True, metavar="DIR")
    pair = "also give one arm's figures against another's, paired; may be repeated"
    flag(parser, "compare", pair, nargs=2, action="append", default=[], metavar="ARM")

    parser = add_command(commands, "prune", prune)
    flags.add_model(parser)
    flag(
        parser,
        "mask",
        "the experts to leave out or to keep, such as routing's mask.json",
        metavar="FILE",
    )
    new = "a safetensors file of new values, by the names that the weights have before pruning"
    flag(parser, "weights", new, metavar="FILE")
    flag(parser, "out", "the new checkpoint's folder; the same command resumes in it", required=True, metavar="DIR")


def add_arms(parser: Parser, default: str = "") -> None:
    flag(
        parser,
        "top_k",
        f"an arm for each k{default}",
        type=flags.integers,
        action="extend",
        default=[],
        metavar="1,2,4",
    )
    terms = f"another arm, of comma-separated terms: {GRAMMAR}; may be repeated"
    flag(parser, "arm", terms, action="append", default=[], metavar="TERMS")


def add_plan(parser: Parser, figures: str) -> Any:
    group = parser.add_argument_group(
        "a plan, for this machine or for another, which --memory and --device_memory then describe"
    )
    flag(group, "plan", f"show {figures}, and run nothing; no weights are needed", action="store_true")
    flags.size_flag(group, "disk_rate", "bytes a second, for projected times", default=DISK_RATE)
    flags.size_flag(group, "link_rate", "bytes a second from the host to the GPU (default: 50GB)")
    rate = f"another machine's GPU, by its data sheet's rate in dense bf16 (default: an H100's {H100_TFLOPS})"
    flag(group, "gpu_tflops", rate, type=float, metavar="N")
    return group


def _add_study(
    commands: Any, name: str, run: Any, tokens: str, scored: bool = True, in_processes: bool = True
) -> Parser:
    parser = add_command(commands, name, run)
    flags.add_model(parser)
    flag(parser, "out", "the results' folder; the same command resumes in it", type=Path, metavar="DIR")
    add_plan(parser, "the first document, the waves, bytes and time")
    _add_corpus(parser.add_argument_group("the corpus"), tokens, scored)
    if in_processes:
        flags.add_host_options(parser)
    return parser


def _add_corpus(group: Any, tokens: str, scored: bool) -> None:
    files = "text, JSON, CSV, Parquet, Arrow, or a folder of them; may be repeated (default: k3-nano's held-out sample)"
    flag(group, "corpus", files, metavar="PATH", action="extend", nargs="+")
    column = "the column of the text, the ids or the conversation; of several, the first that a row has"
    flag(group, "column", column, metavar="NAME", action=flags.Joined)
    flag(group, "prompt_column", "the column of the question that --column answers; it is not scored", metavar="NAME")
    ignored = "go on without this column or key, or take this marker as text; may be repeated"
    flag(group, "ignore", ignored, action="append", default=[], metavar="KEY")
    flag(group, "join", "join each domain's rows into one text, with a blank line between them", action="store_true")
    flag(group, "seq_len", "a longer text is cut into windows of N tokens", type=int, default=SEQ_LEN, metavar="N")
    flag(group, "max_tokens", f"draw N tokens, evenly from the domains (default: {tokens})", type=int, metavar="N")
    if scored:
        stride = "start a window every N tokens, and score only its new ones (default: --seq_len)"
        flag(group, "stride", stride, type=int, metavar="N")
        flag(group, "context", "tokens that open each window and are not scored", type=int, default=0, metavar="N")
        which = "the assistant's tokens and those that a mask leaves, or all"
        flag(group, "score", which, choices=SCORES, default=SCORES[0])


def _add_training(parser: Parser) -> None:
    group = parser.add_argument_group("the adapter and the objective")
    matrices = "the matrices to adapt, as in 'layers.*.self_attn.*'; may be repeated"
    flag(group, "lora", matrices, action="extend", nargs="+", required=True, metavar="PATTERN")
    flag(group, "rank", "of each matrix's change", type=int, default=training.RANK, metavar="R")
    flag(group, "alpha", "the change is multiplied by alpha / rank (default: the rank)", type=float, metavar="X")
    flag(group, "arm", "train under these terms, as for `ablate --arm`", action="append", metavar="TERMS")
    flag(group, "distill", "lower the KL from the model without the arm, not the corpus's loss", action="store_true")
    flag(
        group,
        "held_out",
        "the share of the corpus to measure on",
        type=float,
        default=training.HELD_OUT,
        metavar="SHARE",
    )
    group = parser.add_argument_group("the optimiser, AdamW")
    flag(group, "steps", "train for N steps, in place of --epochs", type=int, metavar="N")
    flag(group, "epochs", "passes over the corpus (default: 1)", type=float, metavar="N")
    default = f"{training.BATCH_TOKENS:,}, or so few that an epoch has {training.LEAST_STEPS} steps"
    flag(group, "batch_tokens", f"the most tokens of a step (default: {default})", type=int, metavar="N")
    flag(group, "learning_rate", "at its peak", type=float, default=training.LEARNING_RATE, metavar="X")
    flag(group, "schedule", "of the rate after the warm-up", choices=training.SCHEDULES, default=training.SCHEDULES[0])
    flag(
        group,
        "warmup",
        "the share of the steps in which it rises",
        type=float,
        default=training.WARMUP,
        metavar="SHARE",
    )
    flag(group, "beta1", "the decay of the gradient's mean", type=float, default=training.BETAS[0], metavar="X")
    flag(group, "beta2", "the decay of its mean square", type=float, default=training.BETAS[1], metavar="X")
    flag(group, "weight_decay", "of the adapter, times the rate", type=float, default=0.0, metavar="X")
    flag(group, "clip", "the greatest norm of a gradient; 0 for any", type=float, default=training.CLIP, metavar="X")
    flag(group, "seed", "for the first values and the documents' order", type=int, default=0, metavar="N")


def _add_layers(parser: Parser) -> None:
    flag(parser, "layers", "run only the first N layers; no more need be installed", type=int, metavar="N")


def _add_groups(parser: Parser) -> None:
    alike = "for intervals, rows with one value in this column are alike (default: runs of neighbouring rows)"
    flag(parser, "group_by", alike, metavar="COLUMN")


def ablate(args: Namespace) -> None:
    """Measure what fewer experts, other routing or fewer bits cost in quality."""
    show(args, experiments.ablate(arms=args.arm, **_options(args, "scan", "scan_layers", "budget", "generate")))


def verify(args: Namespace) -> int:
    """Measure how far the kernels, approx, int8 and mxfp4 are from the reference."""
    result = experiments.verify(**_options(args, "arms", "against", "max_kl", "min_top1"))
    show(args, result)
    for failure in result.summary.get("failures", []):
        flags.print_note(f"kimi-k3: {failure}")
    return THRESHOLD_MISSED if result.summary.get("failures") else 0


def routing(args: Namespace) -> None:
    """Record and analyse which experts the tokens choose."""
    show(args, experiments.routing(**_options(args, "trace", "mask_share", "mask_by", "mask_domain", "layers")))


def capture(args: Namespace) -> None:
    """Write the values of sites for a whole corpus, as safetensors shards with an index."""
    show(args, experiments.capture(**_options(args, "sites", "positions", "layers")))


def attribute(args: Namespace) -> None:
    """Find the experts, heads, layers and tokens behind an answer or a loss, and check the largest."""
    show(args, experiments.attribute(**_options(args, "prompt", "target", "versus", "against", "checks")))


def train(args: Namespace) -> None:
    """Train a LoRA, on a corpus's loss or to win back what an arm loses."""
    if args.arm and args.arm[1:]:
        raise K3Error("An adapter is trained under one arm. Join its terms with commas, or train one for each.")
    names = (field.name for field in dataclasses.fields(training.Hyperparameters))
    result = experiments.train(arm=args.arm and args.arm[0], **_options(args, *names))
    show(args, result)
    if "adapter" in result.summary:
        flags.print_note(f"Adapter: {result.summary['adapter']}")


def report(args: Namespace) -> None:
    """Redraw and combine finished studies, without the model: HTML, PDF and SVG figures, CSV and LaTeX tables."""
    show(args, experiments.write_report(args.studies, out=args.out, compare=args.compare))


def prune(args: Namespace) -> None:
    """Write a checkpoint without the experts that a mask leaves out, and with any new weights."""
    done = experiments.prune(args.model, args.mask, out=args.out, weights=args.weights)
    if args.json:
        flags.print_json(vars(done) | {"out": str(done.out)})
    else:
        sizes = f"{format_size(done.bytes)} of {format_size(done.original_bytes)}"
        fewest = min(done.experts_by_layer.values())
        experts = f"{fewest} to {done.experts}" if fewest < done.experts else done.experts
        flags.print_text("\n".join([f"{done.out}: {experts} experts a layer, {sizes}", *done.notes]))


def _options(args: Namespace, *names: str) -> dict[str, Any]:
    shared = "model", "out", *PLAN_FLAGS, *(field.name for field in dataclasses.fields(Options))
    given = {name: getattr(args, name) for name in (*shared, *names) if name in args}
    paths = args.corpus and [Path(name) for name in args.corpus]
    return flags.load_options(args) | given | {"corpus": args.corpus[0] if paths and not paths[1:] else paths}


def show(args: Namespace, result: Result) -> None:
    if args.json:
        flags.print_json(result.summary)
    else:
        flags.print_text(result)
    if "plan" not in result.summary:
        is_here = result.tables or result.summary["study"] == "report"
        flags.print_note(f"Report: {result.out / 'report.html'}" if is_here else "Process 0 has the report.")
