//! A report as text.

use std::fmt;

use crate::report::{LARGE, Report, Row};

/// Three significant digits, or all before the point.
fn figure(value: f64) -> String {
    if value.fract() == 0.0 {
        return format!("{value:.0}");
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{value:.decimals$}")
}

fn cells(row: &Row, large: Option<&Row>) -> [String; 7] {
    let verdict = match (row.met, large.and_then(|large| large.met)) {
        (Some(false), _) => "MISSED",
        (_, Some(false)) => "MISSED at x10",
        (Some(true), _) => "met",
        (None, _) => "",
    };
    [
        row.name.clone(),
        figure(row.value),
        large.map(|large| figure(large.value)).unwrap_or_default(),
        row.unit.clone(),
        row.goal.clone().unwrap_or_default(),
        verdict.into(),
        row.paper.clone().unwrap_or_default(),
    ]
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_beside_another = |row: &Row| {
            let usual = row.name.strip_suffix(LARGE);
            usual.is_some_and(|name| self.get(name).is_some())
        };
        let mut lines =
            vec![["NAME", "VALUE", "X10", "UNIT", "GOAL", "", "PAPER"].map(String::from)];
        for row in self.results.iter().filter(|row| !is_beside_another(row)) {
            lines.push(cells(row, self.get(&format!("{}{LARGE}", row.name))));
        }
        let widths: [usize; 7] = std::array::from_fn(|column| {
            let widths = lines.iter().map(|line| line[column].chars().count());
            widths.max().unwrap_or(0)
        });

        for machine in &self.machines {
            writeln!(f, "Measured on {machine}.")?;
        }
        writeln!(
            f,
            "X10 is at ten times the usual size. --json gives each method.\n"
        )?;
        for line in &lines {
            let padded = line.iter().zip(widths).enumerate();
            let padded = padded.map(|(column, (cell, width))| match column {
                1 | 2 => format!("{cell:>width$}"),
                _ => format!("{cell:width$}"),
            });
            writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        if !self.omitted.is_empty() {
            writeln!(f, "\nLeft out:")?;
        }
        for omission in &self.omitted {
            writeln!(f, "  {}: {}", omission.what, omission.why)?;
        }
        Ok(())
    }
}
