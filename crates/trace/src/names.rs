//! What the name of an event says about it.

const MAX_NAME: usize = 128;
const MAX_PATH: usize = 256;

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

/// What JAX compiles and runs by itself for arithmetic outside `jit`, in the form of [`function`].
const EAGER: &str = "abs absolute add all amax amin any arange argmax argmin argsort array asarray \
    astype bitwiseand bitwiseor broadcastarrays broadcastindim ceil clip concatenate convertelementtype \
    copy cos cumprod cumsum div divide dot dynamicslice dynamicupdateslice einsum equal exp expanddims \
    expm1 floor floordivide full gather gelu greater greaterequal integerpow iota isfinite isinf isnan \
    less lessequal log log1p logicaland logicalnot logicalor logsoftmax logsumexp matmul max maximum \
    mean min minimum mod moveaxis mul multiply multislice nantonum neg negative norm normal notequal \
    onehot pad pow power prod randint randomfoldin randomseed randomsplit ravel reciprocal reduceall \
    reduceany reducemax reducemin reduceprod reducesum relu remainder repeat reshape roll round rsqrt \
    scatter scatteradd selectn sigmoid sign silu sin slice softmax sort split sqrt square squeeze stack \
    stage std sub subtract sum swapaxes take tanh threefryfoldin threefryseed threefrysplit tile \
    transpose truedivide uniform unstack var where";

/// The name of an event that the hook of `sliceprof run` added, without the prefix that says so.
pub(crate) fn from_hook(event: &str) -> Option<&str> {
    event.strip_prefix("sliceprof: ")
}

/// For the name of a line. The Python tracer records the hook's threads as it does the job's.
pub(crate) fn is_hook_thread(line: &str) -> bool {
    line.split('/').next() == Some("sliceprof")
}

/// Cuts a name to a length that can be stored and shown, and makes it safe to print.
pub fn shorten(name: &str) -> String {
    let kept = &name[..name.floor_char_boundary(MAX_NAME)];
    kept.replace(char::is_control, " ")
}

/// As [`shorten`], but a path's end says most.
pub(crate) fn shorten_path(path: &str) -> String {
    path[path.ceil_char_boundary(path.len().saturating_sub(MAX_PATH))..].replace(char::is_control, " ")
}

/// The last `parts` of a scope or a path.
pub fn innermost(path: &str, parts: usize) -> &str {
    path.rmatch_indices('/').nth(parts.saturating_sub(1)).map_or(path, |(slash, _)| &path[slash + 1..])
}

/// An op's name without the number that XLA gives it, which changes from build to build.
pub fn stem(op: &str) -> &str {
    let name = op.split(['.', '(']).next().filter(|name| !name.is_empty()).unwrap_or(op);
    name.rsplit_once('_').filter(|(_, last)| last.parse::<u32>().is_ok()).map_or(name, |(stem, _)| stem)
}

/// The same for an op and for the kernel that XLA makes of it.
pub(crate) fn kernel(name: &str) -> String {
    name.trim_end_matches(".kd").replace(['.', '-'], "_")
}

/// Every kernel of a CUDA or HIP graph gives the graph as its op.
pub(crate) fn is_graph(op: &str) -> bool {
    op.starts_with("command_buffer")
}

/// For an op or a kernel of which nothing else is known.
pub fn is_copy(name: &str) -> bool {
    matches!(
        stem(name),
        "copy" | "copy-start" | "copy-done" | "transpose" | "wrapped_copy" | "wrapped_transpose"
    ) || ["Memcpy", "Memset", "memcpy", "__amd_rocclr_"].iter().any(|copy| name.starts_with(copy))
}

/// Both halves of an asynchronous collective are of one kind.
pub(crate) fn collective_kind(op: &str) -> &str {
    stem(op).trim_end_matches("-start").trim_end_matches("-done")
}

/// `train 12` and `train 13` mark steps of the same loop.
pub(crate) fn step_name(marker: &str) -> &str {
    marker.trim_end_matches(|c: char| c.is_ascii_digit() || c == ' ')
}

/// A TPU names an op by its whole instruction: `%fusion.2 = f32[8] fusion(…)`.
pub(crate) fn instruction(text: &str) -> &str {
    text.split(" = ").next().unwrap_or(text).trim_start_matches('%')
}

/// Splits `jit_step(1234)` into the module's name and its program id.
pub(crate) fn module(run: &str) -> Option<(&str, u64)> {
    let (name, program) = run.strip_suffix(')')?.rsplit_once('(')?;
    Some((name, program.parse().ok()?))
}

/// For the name or the category of an HLO op. A fusion is named after its parts, and computes.
pub(crate) fn is_collective_op(name: &str) -> bool {
    is_send_or_receive(name)
        || name.starts_with("async-collective-")
        || COLLECTIVES.iter().any(|known| name.starts_with(known)) && !name.contains("_fusion")
}

fn is_send_or_receive(op: &str) -> bool {
    matches!(op.split('.').next(), Some("send" | "send-done" | "recv" | "recv-done"))
}

/// Whether a TPU op waits for its own host: for a callback, or for fed data. A transfer between slices also
/// goes through the host, under the same category, and only the instruction's attributes tell the two apart.
pub(crate) fn waits_for_host(instruction: &str, category: &str, is_multislice: bool) -> bool {
    if instruction.contains("megascale") {
        return false;
    }
    let names_a_handler = instruction.contains("_xla_host_transfer_handler_name");
    let through_host = category.starts_with("host send")
        || category.starts_with("host recv")
        || instruction.contains("is_host_transfer=true");
    matches!(category, "infeed" | "outfeed") || through_host && (names_a_handler || !is_multislice)
}

/// For a collective op or kernel.
pub(crate) fn is_point_to_point(name: &str) -> bool {
    let name = name.to_lowercase();
    name.contains("send") || name.contains("recv")
}

pub(crate) fn is_permute(op: &str) -> bool {
    op.starts_with("collective-permute") || op.starts_with("ppermute")
}

/// An op that only holds others.
pub fn is_control_flow(op: &str) -> bool {
    matches!(op.split('.').next(), Some("while" | "conditional" | "cond" | "call"))
}

pub(crate) fn is_collective_kernel(name: &str) -> bool {
    ["nccl", "rccl", "msccl"].iter().any(|library| name.trim_start_matches("void ").starts_with(library))
}

/// For an event that is not an op. The match is exact, because compiler passes have names such as
/// `all-reduce-reassociate`.
pub(crate) fn is_collective_event(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name).trim_end_matches("_invariant");
    COLLECTIVES.contains(&stem)
        || name == "barrier-cores"
        || name.ends_with(":CollectiveReduce")
        || name.ends_with(":CollectiveReduceV2")
}

/// A host event in which a thread waits for the other hosts. Compiler passes have names such as
/// `cse_barrier_expander`.
pub fn is_barrier(event: &str) -> bool {
    let name = letters(event);
    name.contains("barrier") && !["expander", "optimization", "pass"].iter().any(|word| name.contains(word))
        || ["syncglobaldevices", "syncglobalprocesses", "blockingkeyvalueget"]
            .iter()
            .any(|w| name.contains(w))
}

/// A host event in which Python reads a result.
pub(crate) fn is_fetch(event: &str) -> bool {
    event.starts_with("np.asarray(jax.Array") || event.ends_with("Buffer::Await")
}

/// A host event that is the effect of a slow step, and never its cause.
pub fn is_wait(event: &str) -> bool {
    let name = letters(event);
    is_fetch(event)
        || is_barrier(event)
        || ["blockuntilready", "toliteral", "deviceget", "arraypy"].iter().any(|word| name.contains(word))
}

/// A host event of JAX or XLA themselves, as far as its name tells it from a job's annotation.
pub fn is_runtime(event: &str) -> bool {
    const STAGES: [&str; 5] = ["backend_compile", "lower_", "trace_to_", "shard_args", "ParseArguments"];
    event.contains("::")
        || launched(event).is_some()
        || is_device_put(event)
        || STAGES.iter().any(|stage| event.starts_with(stage))
}

/// A job's annotation of the code that makes its batches.
pub fn is_input(event: &str) -> bool {
    !event.starts_with('$')
        && !is_runtime(event)
        && has_word(event, &["read", "load", "batch", "decode", "input", "produce"])
        && !has_word(event, &["wait", "put", "queue", "enqueue", "ready"])
}

/// A host event that hands a batch to the devices.
pub fn is_device_put(event: &str) -> bool {
    event.contains("DevicePut") || event.contains("device_put")
}

/// The function that a dispatch event launches, in the form of [`function`].
pub(crate) fn launched(event: &str) -> Option<String> {
    let name = event.strip_prefix("PjitFunction(").or_else(|| event.strip_prefix("JaxPmapFunction("))?;
    Some(letters(name.strip_prefix("jit(").unwrap_or(name)))
}

/// The Python function that a program was made from. XLA replaces all but letters and digits in its name.
pub(crate) fn function(module: &str) -> String {
    letters(
        ["jit_", "pjit_", "pmap_"].iter().find_map(|prefix| module.strip_prefix(prefix)).unwrap_or(module),
    )
}

/// Whether unrelated programs may share this function's name.
pub(crate) fn is_anonymous(function: &str) -> bool {
    matches!(function, "" | "lambda" | "f" | "fn" | "fun" | "func" | "wrapped" | "wrapper")
        || function.starts_with("unnamed")
}

pub(crate) fn is_eager(function: &str) -> bool {
    EAGER.split(' ').any(|known| known == function)
}

/// Whether a program is one of JAX's own that only brings the hosts together.
pub(crate) fn is_sync(function: &str) -> bool {
    matches!(function, "psum" | "identityfn" | "broadcastonetoall")
}

/// For a marker or a program.
pub fn is_evaluation(name: &str) -> bool {
    has_word(name, &["eval", "valid", "test"]) && !has_word(name, &["train"])
}

/// For a marker or a program that covers a part of a step.
pub(crate) fn is_microstep(name: &str) -> bool {
    has_word(name, &["micro", "accum"])
}

pub(crate) fn is_epoch(marker: &str) -> bool {
    has_word(marker, &["epoch"])
}

/// For a program that applies accumulated gradients.
pub(crate) fn is_optimizer(module: &str) -> bool {
    has_word(module, &["apply", "update", "optim"]) && !has_word(module, &["metric", "ema", "target"])
}

pub fn has_word(name: &str, beginnings: &[&str]) -> bool {
    let name = name.to_lowercase();
    name.split(|c: char| !c.is_alphabetic())
        .any(|word| beginnings.iter().any(|known| word.starts_with(known)))
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// FNV-1a, which every release computes alike.
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

/// On a CPU an op may hand its work to a pool and return. This event lasts until the program ends.
pub(crate) fn is_program_run(name: &str) -> bool {
    name.starts_with("ThunkExecutor::Execute")
}

/// The op of a CPU whose end an event marks.
pub(crate) fn ended_op(event: &str) -> Option<&str> {
    event.strip_prefix("end: ")
}

/// The runtime's own bookkeeping, and its waits for work that is shown elsewhere.
pub(crate) fn is_noise(name: &str) -> bool {
    ended_op(name).is_some() || name.starts_with("ThreadpoolListener::") || name.ends_with("::Await")
}
