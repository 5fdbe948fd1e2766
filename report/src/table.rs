//! Small tables, for a terminal or for Markdown.

use crate::words::clip;

/// The first column holds names, and the others figures.
pub(crate) struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let rows = [header.map(String::from)].into_iter().chain(rows);
        Self(rows.map(|row| row.iter().map(|cell| clip(cell, 72)).collect()).collect())
    }

    /// Begins with a blank line; nothing at all when there are no rows.
    pub fn text(&self) -> String {
        let [header, _, ..] = &self.0[..] else { return String::new() };
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..header.len()).map(width).collect();
        let mut text = String::from("\n");
        for row in &self.0 {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| match column {
                0 => format!("{cell:width$}"),
                _ => format!("  {cell:>width$}"),
            });
            text += cells.collect::<String>().trim_end();
            text.push('\n');
        }
        text
    }

    pub fn markdown(&self) -> String {
        let [header, rows @ ..] = &self.0[..] else { return String::new() };
        if rows.is_empty() {
            return String::new();
        }
        let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
        let row = |row: &Vec<String>| line(&[&[code(&row[0])], &row[1..]].concat());
        let rule = "|---:".repeat(header.len() - 1);
        format!("\n{}|---{rule}|\n{}", line(header), rows.iter().map(row).collect::<String>())
    }
}

/// In a code span, a name from a trace cannot link, mention or mark up.
pub(crate) fn code(name: &str) -> String {
    format!("`{}`", clip(name, 300).replace('`', "'").replace('|', "¦"))
}
