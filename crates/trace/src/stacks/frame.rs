//! One frame of a stack, and whose code it is.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_FUNCTION_BYTES: usize = 80;
const MAX_FILE_BYTES: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub function: String,
    pub file: String,
    pub line: u32,
}

impl Frame {
    /// Equal on hosts that have the same code in different folders.
    pub fn site(&self) -> (&str, &str, u32) {
        // That name alone would say nothing, so it keeps its package.
        let folders = usize::from(self.file.ends_with("/__init__.py"));
        let start = self.file.rmatch_indices('/').nth(folders).map_or(0, |(slash, _)| slash + 1);
        (&self.function, &self.file[start..], self.line)
    }

    pub fn is_jax(&self) -> bool {
        ["/jax/_src/", "/jax/experimental/", "/jaxlib/"].iter().any(|folder| self.file.contains(folder))
    }

    /// JAX's or PyTorch's, with the code that its compiler generates.
    pub fn is_framework(&self) -> bool {
        let of_torch = ["-packages/torch/", "/torchinductor_", "<eval_with_key>"];
        self.is_jax() || of_torch.iter().any(|part| self.file.contains(part))
    }

    /// The installed package that it belongs to.
    fn package(&self) -> Option<&str> {
        let within = |folder| Some(self.file.rsplit_once(folder)?.1);
        within("/site-packages/").or_else(|| within("/dist-packages/"))?.split('/').next()
    }

    fn is_standard(&self) -> bool {
        let folders = ["/lib/python3", "/lib64/python3", "<frozen "];
        folders.iter().any(|folder| self.file.contains(folder)) && self.package().is_none()
    }

    /// Of a path, the end says most.
    pub(super) fn shorten(&mut self) {
        keep_start(&mut self.function, MAX_FUNCTION_BYTES);
        self.file.drain(..self.file.ceil_char_boundary(self.file.len().saturating_sub(MAX_FILE_BYTES)));
        keep_start(&mut self.file, MAX_FILE_BYTES);
    }
}

/// `function (file.py:12)`
impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (function, file, line) = self.site();
        write!(out, "{function} ({file}:{line})")
    }
}

/// The innermost frame of the job's own code. If all code is installed, the job is the outermost package.
pub fn own_frame(frames: &[Frame]) -> Option<&Frame> {
    let candidates = || frames.iter().filter(|frame| !frame.is_framework() && !frame.is_standard());
    let is_launcher = |frame: &Frame| frame.function == "<module>" && !frame.file.ends_with(".py");
    let outermost = candidates().rev().find_map(Frame::package);
    (candidates().find(|frame| frame.package().is_none() && !is_launcher(frame)))
        .or_else(|| candidates().find(|frame| frame.package() == outermost))
}

/// The frame that called [`own_frame`], if it is of the same file. A helper's name alone may say little.
pub fn own_caller(frames: &[Frame]) -> Option<&Frame> {
    let own = own_frame(frames)?;
    frames.iter().skip_while(|frame| *frame != own).nth(1).filter(|caller| caller.file == own.file)
}

/// Also replaces what a terminal would act on, and what would grow when written as JSON.
pub(super) fn keep_start(text: &mut String, bytes: usize) {
    text.truncate(text.floor_char_boundary(bytes));
    let is_special = |c: char| c.is_control() || c == '"' || c == '\\';
    if text.contains(is_special) {
        *text = text.replace(is_special, " ");
    }
}
