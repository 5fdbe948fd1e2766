//! Where each rank of a hung job stands, for a terminal and as a page.

use std::fmt;
use std::io::{self, BufWriter, Write};

use askama::Template;

use super::report::{HangReport, RankGroup};
use super::words;
use crate::align_columns;
use crate::words::{clip, session_name};

const MAX_GROUPS: usize = 24;
const MAX_REMARKS: usize = 16;

#[derive(Template)]
#[template(path = "hang.html")]
struct Page<'a> {
    name: &'a str,
    report: &'a HangReport,
}

impl HangReport {
    pub fn write_html(&self, out: impl Write) -> io::Result<()> {
        let name = session_name(&self.session);
        let mut out = BufWriter::new(out);
        Page { name, report: self }.write_into(&mut out)?;
        out.flush()
    }

    fn remarks(&self) -> Vec<String> {
        let unread = self.unreadable.iter().map(ToString::to_string).take(MAX_REMARKS);
        unread.chain(self.notes.iter().map(|note| clip(note, 600))).collect()
    }
}

impl RankGroup {
    fn title(&self) -> String {
        words::ranks(&self.ranks)
    }
}

impl fmt::Display for HangReport {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}", self.finding)?;
        self.findings.iter().try_for_each(|finding| writeln!(out, "{}", finding.advice))?;
        writeln!(out, "\nSession  {}\n", clip(&self.session, 400))?;
        let row = |group: &RankGroup| {
            vec![
                group.title(),
                format!("{}{}", group.summary, if group.is_at_fault { "  <- at fault" } else { "" }),
            ]
        };
        let rows: Vec<_> = self.groups.iter().take(MAX_GROUPS).map(row).collect();
        writeln!(out, "{}", align_columns(&["WHO", "WHERE"], &rows).join("\n"))?;
        if self.groups.len() > MAX_GROUPS {
            writeln!(out, "and {} more, in --json and --html", self.groups.len() - MAX_GROUPS)?;
        }
        for (index, remark) in self.remarks().iter().enumerate() {
            writeln!(out, "{}note: {remark}", if index == 0 { "\n" } else { "" })?;
        }
        Ok(())
    }
}
