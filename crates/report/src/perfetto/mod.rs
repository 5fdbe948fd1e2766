//! Writes the traces of a session as one Perfetto trace, event by event.

mod lanes;
mod packets;

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use lanes::Lanes;
use packets::Writer;
use sliceprof_logdir::Session;
use sliceprof_trace::events::{Contents, Plane, Trace};
use sliceprof_trace::json::Args;

use crate::captures::{self, Recording};
use crate::session::{Clock, in_rank_order, read_each, shifts, split_unreadable, unopened};
use crate::{Error, Unreadable};

#[derive(Debug, Default)]
pub struct Exported {
    hosts: usize,
    pub events: u64,
    /// A trace that proves corrupt part-way is listed here, and its earlier events stay in the file.
    pub unreadable: Vec<Unreadable>,
}

/// Exports the hosts named, or all of them. Time zero is the start of the capture's window, or of
/// the earliest trace where one began before that, whichever hosts are chosen.
pub async fn export(
    session: Session,
    hosts: &[String],
    out: impl Write + Send + 'static,
) -> Result<Exported, Error> {
    let session = Arc::new(session);
    let is_known = |host: &&String| session.traces().iter().any(|trace| trace.host == **host);
    if let Some(host) = hosts.iter().find(|host| !is_known(host)) {
        return Err(Error::NoSuchHost { session: session.path().into(), host: host.clone() });
    }
    let is_chosen = |host: &String| hosts.is_empty() || hosts.contains(host);
    let read_clock = |file, _: &mut Trace, contents @ Contents { times, .. }: &Contents| {
        Ok((
            Clock { file, start_time_ns: times.start_ns, first_line_ns: times.first_line_ns },
            Recording::of(contents),
        ))
    };
    let clocks = read_each(&session, in_rank_order(&session), read_clock).await;
    let (clocks, mut unreadable) = split_unreadable(&session, clocks)?;
    unreadable.extend(unopened(&session));
    let recordings = clocks.iter().filter_map(|(file, (_, recording))| Some((*file, (*recording)?)));
    let set_aside = captures::set_aside(&session, recordings.collect());
    let clocks = clocks.into_iter().filter(|(file, _)| !set_aside.contains_key(file));
    let clocks: Vec<_> = clocks.map(|(_, (clock, _))| clock).collect();
    unreadable.extend(set_aside.into_values());
    unreadable.retain(|file| is_chosen(&file.host));

    let shifts = shifts(&session, &clocks);
    // Perfetto has no times before zero.
    let begins = clocks.iter().zip(&shifts).map(|(clock, shift)| shift.saturating_add(clock.zero_ns()));
    let earliest = begins.min().unwrap_or(0).min(0);
    let files = clocks.iter().zip(shifts).map(|(clock, shift)| (clock.file, shift.saturating_sub(earliest)));
    let files: Vec<_> = files.filter(|(file, _)| is_chosen(&session.traces()[*file].host)).collect();

    let write =
        move || write_all(&session, &files, Exported { unreadable, ..Exported::default() }, Box::new(out));
    tokio::task::spawn_blocking(write).await.map_err(|failure| Error::Write(io::Error::other(failure)))?
}

fn write_all(
    session: &Session,
    files: &[(usize, i64)],
    mut done: Exported,
    out: Box<dyn Write>,
) -> Result<Exported, Error> {
    let mut writer = Writer::new(BufWriter::with_capacity(1 << 20, out));
    for &(file, shift_ns) in files {
        let file = &session.traces()[file];
        let mut copy = || {
            let (mut trace, contents) = file.open_with(Args::All)?;
            let mut planes = contents.planes.iter().filter(|plane| !plane.lines.is_empty());
            planes.try_for_each(|plane| write_plane(&mut trace, plane, &file.host, shift_ns, &mut writer))
        };
        match copy() {
            Ok(()) => done.hosts += 1,
            Err(error) => done.unreadable.push(Unreadable::new(file, &error)),
        }
        writer.flush().map_err(Error::Write)?;
    }
    if done.hosts == 0 {
        return Err(Error::NothingReadable { session: session.path().into(), files: done.unreadable });
    }
    Ok(Exported { events: writer.events, ..done })
}

fn write_plane(
    trace: &mut Trace,
    plane: &Plane,
    host: &str,
    shift_ns: i64,
    writer: &mut Writer,
) -> Result<(), sliceprof_trace::Error> {
    let process = writer.process(&format!("{host} {}", plane.name));
    let stat_names = trace.stat_names(plane)?;
    let mut names = writer.intern_stats(stat_names);
    names.events = trace.event_metadata(plane, |metadata| writer.intern_event(metadata, &names))?;
    for line in &plane.lines {
        let mut lanes = Lanes::new(process, &line.name);
        let mut events = trace.events(line);
        let mut copy = || {
            while !writer.has_failed()
                && let Some(event) = events.read()?
            {
                let [start, end] = [event.start_ns, event.end_ns]
                    .map(|at| at.saturating_add(shift_ns).max(0).unsigned_abs());
                lanes.place(writer, start, end, |writer, track| {
                    writer.begin(track, start..end, event, &names)
                });
            }
            Ok::<_, sliceprof_trace::Error>(())
        };
        let copied = copy();
        lanes.close(writer);
        copied?;
    }
    Ok(())
}
