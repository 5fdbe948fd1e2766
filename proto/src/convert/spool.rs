use std::time::Duration;

use sliceprof_core::capture::Slot;
use sliceprof_core::link::{Origin, SpoolEntry};
use sliceprof_core::{ApiError, RefInstant, Window, check_name};

use super::link::wire_nanos;
use crate::link::{TraceSlot, spool_entries};
use crate::v1;

impl From<SpoolEntry> for spool_entries::Entry {
    fn from(SpoolEntry { capture, round, target, origin }: SpoolEntry) -> Self {
        let origin = origin.map(|origin| spool_entries::Origin {
            job: origin.job,
            session: origin.session,
            backend: v1::Backend::from(origin.backend).into(),
            start: origin.window.start.0,
            duration_ns: wire_nanos(origin.window.duration),
            size: origin.size,
            index: origin.index,
            rank: origin.rank,
            slice: origin.slice,
        });
        Self { capture, round, target, origin }
    }
}

impl TryFrom<spool_entries::Entry> for SpoolEntry {
    type Error = ApiError;

    fn try_from(
        spool_entries::Entry { capture, round, target, origin }: spool_entries::Entry,
    ) -> Result<Self, ApiError> {
        check_name("capture", &capture)?;
        check_name("target", &target)?;
        let origin = origin.and_then(|origin| {
            check_name("session", &origin.session).ok()?;
            Some(Origin {
                job: origin.job,
                session: origin.session,
                backend: super::spec::backend(origin.backend).ok()?,
                window: Window {
                    start: RefInstant(origin.start),
                    duration: Duration::from_nanos(origin.duration_ns),
                },
                size: origin.size,
                index: origin.index,
                rank: origin.rank,
                slice: origin.slice,
            })
        });
        Ok(Self { capture, round, target, origin })
    }
}

impl From<Slot> for TraceSlot {
    fn from(Slot { entry, logdir, result }: Slot) -> Self {
        let origin = entry.origin.as_ref();
        Self {
            logdir,
            session: origin.map(|origin| origin.session.clone()).unwrap_or_default(),
            name: entry.target.clone(),
            time_zero: origin.map_or(0, |origin| origin.window.start.0),
            entry: Some(entry.into()),
            result: result.map(Into::into),
        }
    }
}
