//! Tells what kind of time each event of a trace stands for.

use super::planes::{accelerator, is_host};
pub use super::span_reader::SpanReader;
pub use super::span_types::{Span, SpanKind};
use super::{Device, torch};
use crate::Error;
use crate::events::{Contents, Line, Plane, Trace};

impl SpanReader {
    pub fn new(trace: &mut Trace, contents: &Contents) -> Result<Self, Error> {
        let device = contents.planes.iter().find_map(accelerator).unwrap_or(Device::Cpu);
        let mut reader = Self { device, is_torch: contents.torch.is_some(), ..Self::default() };
        for plane in contents.planes.iter().filter(|plane| is_host(plane)) {
            if device == Device::Tpu || reader.is_torch {
                trace.event_metadata(plane, |kind| {
                    reader.is_multislice |= kind.name.starts_with("MegaScale:");
                    reader.has_point_to_point |= torch::is_point_to_point(&kind.name);
                })?;
            }
        }
        Ok(reader)
    }

    /// Gives `visit` the spans of a plane, line after line, and adds its ops to their totals.
    pub fn plane(
        &mut self,
        trace: &mut Trace,
        plane: &Plane,
        visit: &mut impl FnMut(&Line, Span),
    ) -> Result<(), Error> {
        match self.is_torch {
            _ if plane.lines.is_empty() => Ok(()),
            true => self.torch_plane(trace, plane, &mut |line, span, _| visit(line, span)),
            false => self.xla_plane(trace, plane, visit),
        }
    }
}
