//! A comparison for a terminal, or for a pull request.

use std::fmt;

use sliceprof_trace::summary::{CostCategory, Pass};

use super::{Change, Comparison, Conclusion};
use crate::layers::PASSES;
use crate::table::{Table, code};
use crate::words::{clip, signed, time};

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (verdict, detail) = self.headline();
        writeln!(out, "{verdict}: {detail}")?;
        self.reasons().try_for_each(|(title, text)| writeln!(out, "{title}: {}.", clip(text, 400)))?;
        self.tables().iter().try_for_each(|table| out.write_str(&table.text()))?;
        writeln!(out, "\n{}", clip(&self.finding, 300))?;
        self.unreadable
            .iter()
            .chain(&self.notes)
            .try_for_each(|note| writeln!(out, "note: {}", clip(note, 900)))
    }
}

impl Comparison {
    pub fn markdown(&self) -> String {
        let (verdict, detail) = self.headline();
        let tables: String = self.tables().iter().map(Table::markdown).collect();
        let unreadable: String =
            self.unreadable.iter().map(|file| format!("\nNot read: {}\n", code(file))).collect();
        let cause: String =
            self.reasons().map(|(title, text)| format!("\n{title}: {}\n", code(text))).collect();
        let notes: String = self.notes.iter().map(|note| format!("\nNote: {}\n", code(note))).collect();
        format!(
            "**{verdict}:** {detail}\n{cause}{tables}\nNew session: {}\n{unreadable}{notes}",
            code(&self.finding)
        )
    }

    fn reasons(&self) -> impl Iterator<Item = (&str, &String)> {
        self.cause
            .iter()
            .map(|cause| ("Cause", cause))
            .chain(self.grown.iter().map(|grown| ("In the model", grown)))
    }

    fn headline(&self) -> (&'static str, String) {
        let limit = self.max_regression_percent;
        let by_mean = match self.verdict {
            Conclusion::Regression => self.median.change_percent <= limit.max(self.median.noise_percent),
            Conclusion::WithinNoise => self.median.change_percent <= limit,
            _ => false,
        };
        let (which, change) = if by_mean { ("mean", &self.mean) } else { ("median", &self.median) };
        let (verdict, reason) = match self.verdict {
            Conclusion::Regression => ("Regression", format!("over the limit of {limit}%")),
            Conclusion::WithinNoise => (
                "Within noise",
                format!(
                    "over the limit of {limit}%, but noise is {:.1}%; capture more steps",
                    change.noise_percent
                ),
            ),
            Conclusion::WithinThreshold if !self.conclusive => {
                let noise = self.median.noise_percent.max(self.mean.noise_percent);
                let doubt = format!("noise of {noise:.1}% could hide that much; capture more steps");
                ("No regression", format!("and the limit is {limit}%, but {doubt}"))
            }
            Conclusion::WithinThreshold => ("No regression", format!("and the limit is {limit}%")),
            Conclusion::Improvement => ("Improvement", "more than noise".into()),
        };
        let [from, to] = [change.base_ms, change.new_ms].map(|ms| time(ms * 1e6));
        (
            verdict,
            format!("the {which} step went from {from} to {to} ({:+.1}%), {reason}.", change.change_percent),
        )
    }

    fn tables(&self) -> [Table; 4] {
        let step = |name: &str, change: &Change| {
            let [name, base, new, _] = moved(name.into(), change.base_ms, change.new_ms);
            let Change { change_percent, noise_percent, .. } = change;
            [name, base, new, format!("{change_percent:+.1}%"), format!("±{noise_percent:.1}%")]
        };
        let ops = self.ops.iter().map(|op| {
            let category = match op.category {
                CostCategory::Device => "",
                CostCategory::Collective => " (collective)",
                CostCategory::StepThread | CostCategory::OtherThread => " (host)",
            };
            moved(clip(&op.placed_name(), 58) + category, op.base_ms, op.new_ms)
        });
        let hosts = self.hosts.iter().map(|host| {
            let was = (host.host != host.base_host).then(|| format!(" (was {})", host.base_host));
            moved(host.host.clone() + &was.unwrap_or_default(), host.base_ms, host.new_ms)
        });
        let (base, new) =
            (format!("Base, {} steps", self.base_steps), format!("New, {} steps", self.new_steps));
        [
            Table::new(
                ["Step time", &base, &new, "Change", "Noise"],
                [step("median", &self.median), step("mean", &self.mean)],
            ),
            self.layers(),
            Table::new(["Op, per step", "Base", "New", "Change"], ops),
            Table::new(["Host, outside collectives", "Base", "New", "Change"], hosts),
        ]
    }

    /// The difference of the two trees, with a column for each pass that moved.
    fn layers(&self) -> Table {
        let has_moved = |pass| self.layers.iter().any(|layer| layer.change_ms[&pass] != 0.0);
        let mut passes: Vec<_> = PASSES.into_iter().filter(|(pass, _)| has_moved(*pass)).collect();
        passes.pop_if(|(pass, _)| *pass == Pass::Other);
        let rows = self.layers.iter().map(|layer| {
            let changes = passes.iter().map(|(pass, _)| Some(layer.change_ms[pass]).filter(|ms| *ms != 0.0));
            let changes = changes.map(|ms| ms.map_or("-".into(), signed));
            moved(layer.label.clone(), layer.base_ms, layer.new_ms).into_iter().chain(changes).collect()
        });
        let headings =
            ["Layer, per step", "Base", "New", "Change"].into_iter().chain(passes.iter().map(|pass| pass.1));
        Table::of(headings.map(String::from).collect(), rows)
    }
}

fn moved(name: String, base_ms: f64, new_ms: f64) -> [String; 4] {
    [name, time(base_ms * 1e6), time(new_ms * 1e6), signed(new_ms - base_ms)]
}
