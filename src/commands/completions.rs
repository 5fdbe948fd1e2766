//! `sliceprof completions`.

use clap_complete::Shell;

use crate::exit::Exit;
use crate::terminal;

const AFTER_HELP: &str = "\
Examples:
  source <(sliceprof completions bash)
  sliceprof completions zsh > ~/.zfunc/_sliceprof
  sliceprof completions fish > ~/.config/fish/completions/sliceprof.fish";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args, mut command: clap::Command) -> Exit {
    // The generator panics if a write fails, as one to `head` does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "sliceprof", &mut script);
    terminal::out(String::from_utf8_lossy(&script).trim_end());
    Exit::Success
}
