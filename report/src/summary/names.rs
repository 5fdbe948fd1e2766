//! What the name of an event says about it.

const LONGEST_NAME: usize = 128;

/// As HLO spells them, and as JAX names the ops after its own primitives.
const COLLECTIVES: [&str; 16] = [
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
    "all_gather",
    "all_to_all",
    "pbroadcast",
    "pmax",
    "pmin",
    "ppermute",
    "psum",
    "ragged_all_to_all",
    "reduce_scatter",
];

/// Cuts a name to a length that can be stored and shown, and makes it safe to print.
pub(crate) fn shorten(name: &str) -> String {
    let kept = &name[..name.floor_char_boundary(LONGEST_NAME)];
    kept.replace(char::is_control, " ")
}

/// `train 12` and `train 13` mark steps of the same loop.
pub(crate) fn step_name(marker: &str) -> &str {
    marker.trim_end_matches(|c: char| c.is_ascii_digit() || c == ' ')
}

/// A TPU names an op by its whole instruction: `%fusion.2 = f32[8] fusion(…)`.
pub(super) fn instruction(text: &str) -> &str {
    text.split(" = ").next().unwrap_or(text).trim_start_matches('%')
}

/// Splits `jit_step(1234)` into the module's name and its program id.
pub(super) fn module(run: &str) -> Option<(&str, u64)> {
    let (name, program) = run.strip_suffix(')')?.rsplit_once('(')?;
    Some((name, program.parse().ok()?))
}

/// For the name or the category of an HLO op. A fusion is named after its parts, and computes.
pub(super) fn is_collective_op(name: &str) -> bool {
    let transfer = matches!(name.split('.').next(), Some("send" | "send-done" | "recv" | "recv-done"));
    transfer || COLLECTIVES.iter().any(|known| name.starts_with(known)) && !name.contains("_fusion")
}

pub(super) fn is_collective_kernel(name: &str) -> bool {
    ["nccl", "rccl", "msccl"].iter().any(|library| name.trim_start_matches("void ").starts_with(library))
}

/// For an event that is not an op. The match is exact, because compiler passes have names such as
/// `all-reduce-reassociate`.
pub(super) fn is_collective_event(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name).trim_end_matches("_invariant");
    COLLECTIVES.contains(&stem)
        || name == "barrier-cores"
        || name.starts_with("MegaScale:")
        || name.ends_with(":CollectiveReduce")
        || name.ends_with(":CollectiveReduceV2")
}

/// On a CPU an op may hand its work to a pool and return. This event lasts until the program ends.
pub(super) fn is_program_run(name: &str) -> bool {
    name.starts_with("ThunkExecutor::Execute")
}

/// The runtime's own bookkeeping, and its waits for work that is shown elsewhere.
pub(super) fn is_noise(name: &str) -> bool {
    name.starts_with("end: ") || name.starts_with("ThreadpoolListener::") || name.ends_with("::Await")
}
