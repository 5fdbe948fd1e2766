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

/// The first column holds names, as do those whose heading starts with `<`, and the others figures.
/// Either form is empty when there are no rows.
pub(crate) struct Table {
    headings: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self::of(headings.map(String::from).into(), rows.into_iter().map(Vec::from))
    }

    pub fn of(headings: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        let rows = rows.into_iter().map(|row| row.iter().map(|cell| clip(cell, 72)).collect());
        Self { headings, rows: rows.collect() }
    }

    pub fn text(&self) -> String {
        let aligned =
            |heading: &String| heading.strip_prefix('<').map_or(format!(">{heading}"), String::from);
        let others: Vec<_> = self.headings[1..].iter().map(aligned).collect();
        let headings: Vec<_> = self.headings[..1].iter().chain(&others).map(String::as_str).collect();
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
    format!("`{}`", clip(name, 400).replace('`', "'").replace('|', "¦"))
}
