//! Says in one line why a job that uses a framework is not watched.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs::process::{MMapPath, Process};
use sliceprof_agent::{Agent, say};
use tokio::time::{Instant, sleep};

use super::folder;
use super::processes::Job;

const POLL: Duration = Duration::from_millis(500);
/// Until then, a job that imports TensorFlow or PyTorch for its data may be on its way to JAX or to a step.
const START_GRACE: Duration = Duration::from_secs(120);

/// The most telling first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Finding {
    /// The hook cannot be in the process.
    Unhooked(String),
    /// JAX is watched as soon as it computes.
    Jax,
    /// The hook has found nothing to watch so far.
    Idle(String),
}

/// Looks less and less often, until a hook has connected. `unsaid` is for the caller to say if the job ends first.
pub async fn explain(agent: &Agent, folder: &Path, job: Job, unsaid: &mut Option<String>) {
    let (began, python_path) = (Instant::now(), folder::python_path(folder));
    while agent.hooked_pids().is_empty() {
        let python_path = Some(python_path.as_path()).filter(|_| !folder::was_loaded_by_wheel(folder));
        match job.processes().filter_map(|process| examine(&process, python_path)).min() {
            Some(Finding::Idle(line)) if began.elapsed() < START_GRACE => *unsaid = Some(line),
            Some(Finding::Idle(line) | Finding::Unhooked(line)) => {
                say(&line);
                break;
            }
            Some(Finding::Jax) => *unsaid = None,
            None => {}
        }
        sleep(POLL.max(began.elapsed() / 4)).await;
    }
    *unsaid = None;
}

/// `python_path` is where the hook is, unless it comes by the wheel.
fn examine(process: &Process, python_path: Option<&Path>) -> Option<Finding> {
    let file = |path| if let MMapPath::Path(file) = path { Some(file) } else { None };
    let files: Vec<PathBuf> = process.maps().ok()?.into_iter().filter_map(|map| file(map.pathname)).collect();
    let frameworks = [("jaxlib", "JAX"), ("torch", "PyTorch"), ("tensorflow", "TensorFlow")];
    let (library, framework) = frameworks.into_iter().find_map(|(package, framework)| {
        let is_its_own =
            |file: &&PathBuf| file.iter().any(|name| name == package) && is_extension(file, package);
        Some((files.iter().find(is_its_own)?, framework))
    })?;
    let line = |cause: &str| format!("process {} runs {framework} unwatched, because {cause}", process.pid);
    let is_old = |name: &OsStr| (6..=9).any(|minor| *name == *format!("python3.{minor}"));
    Some(match (framework, python_path.and_then(|path| why_unhooked(process, path))) {
        ("TensorFlow", _) => {
            Finding::Idle(line("the hook knows only JAX and PyTorch; capture it by its server's address"))
        }
        _ if library.iter().any(is_old) => Finding::Unhooked(line("the hook needs Python 3.10 or later")),
        (_, Some(cause)) => Finding::Unhooked(line(&format!("{cause}, or install the sliceprof wheel"))),
        ("JAX", None) => Finding::Jax,
        (_, None) => {
            Finding::Idle(line("it has made no process group, and no optimizer of torch.optim has stepped"))
        }
    })
}

/// An environment, with all that is in it, may be named after a framework.
fn is_extension(file: &Path, package: &str) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    match package {
        "torch" => name.starts_with("_C.cpython"),
        "tensorflow" => name.starts_with("libtensorflow"),
        _ => true,
    }
}

fn why_unhooked(process: &Process, python_path: &Path) -> Option<&'static str> {
    let command = process.cmdline().ok()?;
    let flags = command.iter().skip(1).map_while(|word| word.strip_prefix('-'));
    let mut letters = flags.flat_map(|flag| flag.chars().take_while(|letter| !"-cmWX".contains(*letter)));
    let their_path = process.environ().ok()?.remove(OsStr::new("PYTHONPATH")).unwrap_or_default();
    if letters.any(|letter| "IES".contains(letter)) {
        Some("Python runs with -I, -E or -S; leave that out")
    } else if !env::split_paths(&their_path).any(|entry| entry == python_path) {
        Some("its PYTHONPATH was overwritten; add to it, as in PYTHONPATH=$PYTHONPATH:DIR")
    } else {
        None
    }
}
