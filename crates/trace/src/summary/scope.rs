//! Names the part of the model that an op belongs to.
//!
//! JAX gives an op a name such as `jit(step)/transpose(jvp(Model))/while/body/checkpoint/mlp/mul`: its
//! transformations, its named scopes and its primitive. Flax Linen and Haiku open a scope for each module. Flax
//! NNX and plain JAX open none, and there the classes and functions on the op's Python stack stand in for them.

use super::detail::{Origin, Pass};
use crate::names;

const MAX_LAYERS: usize = 24;
/// A name nests a few transformations. More is damage, and must not fill the stack.
const MAX_NESTING: usize = 16;
/// What JAX's control flow and calls add to a name.
const PLUMBING: [&str; 16] = [
    "while",
    "body",
    "cond",
    "scan",
    "checkpoint",
    "remat",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "pjit",
    "jit",
    "shard_map",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vjp_call_jaxpr",
    "custom_lin",
];

/// A class or a function on an op's stack.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Caller<'a> {
    name: &'a str,
    is_class: bool,
}

/// Whether a qualified name is that of the function from which the program `root` was made.
pub(super) fn is_root(qualified: &str, root: &str) -> bool {
    names::function(qualified.rsplit('.').next().unwrap_or(qualified)) == root
}

/// Takes a stack's qualified names, innermost first, and gives what lies within the function `root`.
pub(super) fn callers<'a>(stack: impl Iterator<Item = &'a str>, root: &str) -> Vec<Caller<'a>> {
    let mut callers = Vec::<Caller>::new();
    for qualified in stack {
        let own = qualified.rsplit("<locals>.").next().unwrap_or(qualified);
        let (class, function) = own.rsplit_once('.').unwrap_or(("", own));
        let is_root = is_root(qualified, root);
        let is_wrapper = own != qualified
            && !function.starts_with("loss")
            && ["fn", "fun", "wrapper", "wrapped", "inner", "body"].iter().any(|end| function.ends_with(end));
        if !class.is_empty() && (!is_root || function == "__call__") {
            // Its private helpers are a part of it.
            while callers.pop_if(|callee| !callee.is_class && callee.name.starts_with('_')).is_some() {}
            callers.push(Caller { name: class, is_class: true });
        } else if !is_root && !is_wrapper && !function.starts_with('<') && !function.starts_with("__") {
            callers.push(Caller { name: function, is_class: false });
        }
        if is_root || function == "<module>" {
            break;
        }
    }
    callers.dedup();
    callers.reverse();
    callers
}

/// An op's name, taken apart.
#[derive(Default)]
pub(super) struct OpName<'a> {
    /// Each with whether it is a named scope, and not a jitted function.
    layers: Vec<(&'a str, bool)>,
    primitive: &'a str,
    pass: Pass,
    has_program: bool,
}

impl<'a> OpName<'a> {
    pub fn parse(name: &'a str) -> Self {
        // XLA joins the names of ops that it merges, and a TPU's profiler adds a colon.
        let name = name.split(';').next().unwrap_or(name).trim_end_matches(':');
        let (mut parsed, mut parts) = (Self::default(), split(name));
        // Collectives that were combined have what their names share, and then the rest of each: `mlp/(add:mul)`.
        if let Some(rests) = parts.pop_if(|last| last.starts_with('(')) {
            parts.extend(split(rests[1..].trim_end_matches(')').split(':').next().unwrap_or_default()));
        }
        let last = parts.pop().unwrap_or_default();
        parts.into_iter().for_each(|part| parsed.add(part, 0));
        match unwrapped(last) {
            Some(_) => {
                let known = parsed.layers.len();
                parsed.add(last, 0);
                parsed.primitive = parsed.layers.drain(known..).next_back().map_or("call", |(name, _)| name);
            }
            // Older JAX adds the primitive's parameters, and an argument's name has its keys.
            None if parsed.has_program => parsed.primitive = last.split('[').next().unwrap_or(last),
            None => parsed.primitive = last,
        }
        parsed
    }

    fn add(&mut self, part: &'a str, depth: usize) {
        match unwrapped(part) {
            Some(("jit" | "pjit" | "pmap" | "xla_pmap", function)) => {
                let is_program = !std::mem::replace(&mut self.has_program, true);
                if !is_program && function != "main" && !function.starts_with(['_', '<']) {
                    self.layers.push((function, false));
                }
            }
            Some((transformation, inner)) if depth < MAX_NESTING => {
                match (transformation, self.pass) {
                    ("jvp", Pass::Other) => self.pass = Pass::Forward,
                    ("transpose", Pass::Other | Pass::Forward) => self.pass = Pass::Backward,
                    _ => {}
                }
                split(inner).into_iter().for_each(|part| self.add(part, depth + 1));
            }
            None if part == "rematted_computation" => self.pass = Pass::Rematerialisation,
            // An einsum is a scope named after its subscripts.
            None if PLUMBING.contains(&part) || part.starts_with("branch_") || part.contains("->") => {}
            None if !part.is_empty() => self.layers.push((part, true)),
            _ => {}
        }
    }

    /// Without its source.
    pub fn origin(&self, callers: &[Caller]) -> Origin {
        let named = || self.layers.iter().filter(|(_, is_named)| *is_named).map(|(name, _)| *name);
        let classes = || callers.iter().filter(|caller| caller.is_class).map(|class| class.name);
        // Linen names the outermost scope after its class.
        let names_its_modules = named().next().is_some_and(|first| {
            named().count() >= classes().count() || classes().any(|class| class == first)
        });
        let callers = if names_its_modules { &[] } else { callers };
        let layers = self.layers.iter().map(|(name, _)| *name);
        let layers = layers.filter(|name| callers.iter().all(|caller| caller.name != *name));
        // An op that only brings an argument into shape is named after that.
        let is_argument = !self.has_program && self.layers.is_empty() && callers.is_empty();
        let layers = layers.chain(is_argument.then_some("(arguments)"));
        let path = callers.iter().map(|caller| caller.name).chain(layers).take(MAX_LAYERS);
        let path: Vec<_> =
            path.chain([self.primitive]).map(|name| names::shorten(name).replace('/', ".")).collect();
        Origin { scope: (!self.primitive.is_empty()).then(|| path.join("/")), pass: self.pass, source: None }
    }
}

/// `jvp(Model)` as its two names.
fn unwrapped(part: &str) -> Option<(&str, &str)> {
    let (outer, inner) = part.strip_suffix(')')?.split_once('(')?;
    outer.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_').then_some((outer, inner))
}

/// At each slash that is outside brackets.
fn split(name: &str) -> Vec<&str> {
    let mut depth = 0_usize;
    let is_separator = |character| {
        match character {
            '(' | '[' => depth += 1,
            ')' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        character == '/' && depth == 0
    };
    name.split(is_separator).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `stack` is outermost first.
    fn scope(name: &str, stack: &str) -> (String, Pass) {
        let origin = OpName::parse(name).origin(&callers(stack.split_whitespace().rev(), "step"));
        (origin.scope.unwrap_or_default(), origin.pass)
    }

    #[test]
    fn every_pass_of_a_layer_has_the_same_scope() {
        for (name, pass) in [
            ("jit(step)/jvp(Model)/while/body/mlp/mul", Pass::Forward),
            ("jit(step)/jit(main)/transpose(jvp(Model))/while/body/checkpoint/mlp/mul:", Pass::Backward),
            (
                "jit(step)/transpose(jvp(Model))/checkpoint/rematted_computation/mlp/mul",
                Pass::Rematerialisation,
            ),
            ("jit(step)/vmap(Model/mlp)/cond/branch_1_fun/ab,b->a/mul[a=b/c];jit(step)/add", Pass::Other),
        ] {
            assert_eq!(scope(name, "main step Model.__call__ Mlp.__call__"), ("Model/mlp/mul".into(), pass));
        }
    }

    #[test]
    fn without_named_scopes_the_stack_gives_the_layers() {
        let nnx = "<module> main step step.<locals>.diff_wrapper loss_fn Decoder.__call__ Decoder._scan \
                   Decoder._scan.<locals>.layer_fn MlpBlock.__call__ Dense.__call__ _dot";
        assert_eq!(scope("jit(step)/jvp()/dot_general", nnx).0, "loss_fn/Decoder/MlpBlock/Dense/dot_general");
        assert_eq!(scope("jit(step)/jvp()/wi/add", nnx).0, "loss_fn/Decoder/MlpBlock/Dense/wi/add");
        let plain = "main main.<locals>.step main.<locals>.<lambda> main.<locals>._mlp";
        assert_eq!(scope("jit(step)/jit(silu)/jit(_where)/mul", plain).0, "_mlp/silu/mul");
        assert_eq!(scope("jit(step)/jit(silu)", plain).0, "_mlp/silu");
    }

    #[test]
    fn an_odd_name_is_kept_or_unknown() {
        assert_eq!(scope("state['a/b']", "").0, "(arguments)/state['a.b']");
        assert_eq!(scope("jit(step)/mlp/(add:a,b->a/mul)", "").0, "mlp/add");
        assert_eq!(scope("", "step mlp").0, "");
        assert_eq!(scope(&format!("{}{}/x", "jvp(".repeat(50_000), ")".repeat(50_000)), "step f").0, "f/x");
    }
}
