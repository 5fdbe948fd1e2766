//! Small tables, for a terminal or for Markdown.

use console::{Alignment, measure_text_width, pad_str};

use crate::words::clip;

/// The lines of a table, headings first. A heading that starts with `>` aligns its column to the right.
///
/// Cells may be coloured. A table library would take more lines to turn its borders and padding off.
pub fn align_columns(headings: &[&str], rows: &[Vec<String>]) -> Vec<String> {
    let titles = headings.iter().map(|heading| heading.trim_start_matches('>').into()).collect();
    let rows = || std::iter::once(&titles).chain(rows);
    let column = |(index, heading): (usize, &&str)| {
        let width = rows().filter_map(|row| row.get(index)).map(|cell| measure_text_width(cell)).max();
        (width.unwrap_or(0), if heading.starts_with('>') { Alignment::Right } else { Alignment::Left })
    };
    let columns: Vec<_> = headings.iter().enumerate().map(column).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&columns).map(|(cell, (width, side))| pad_str(cell, *width, *side, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().into()
    };
    rows().map(line).collect()
}

/// The first column holds names, and the others figures. Either form is empty when there are no rows.
pub(crate) struct Table {
    headings: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let rows = rows.into_iter().map(|row| row.iter().map(|cell| clip(cell, 72)).collect());
        Self { headings: headings.map(String::from).into(), rows: rows.collect() }
    }

    pub fn text(&self) -> String {
        let figures: Vec<_> = self.headings[1..].iter().map(|heading| format!(">{heading}")).collect();
        let headings: Vec<_> = self.headings[..1].iter().chain(&figures).map(String::as_str).collect();
        self.paragraph(&align_columns(&headings, &self.rows))
    }

    pub fn markdown(&self) -> String {
        let line = |cells: &[String]| format!("| {} |", cells.join(" | "));
        let mut lines =
            vec![line(&self.headings), format!("|---{}|", "|---:".repeat(self.headings.len() - 1))];
        lines.extend(self.rows.iter().map(|row| line(&[&[code(&row[0])], &row[1..]].concat())));
        self.paragraph(&lines)
    }

    fn paragraph(&self, lines: &[String]) -> String {
        if self.rows.is_empty() { String::new() } else { format!("\n{}\n", lines.join("\n")) }
    }
}

/// In a code span, a name from a trace cannot link, mention or mark up.
pub(crate) fn code(name: &str) -> String {
    format!("`{}`", clip(name, 300).replace('`', "'").replace('|', "¦"))
}
