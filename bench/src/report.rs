//! Figures, their goals, and the JSON that holds them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// Ends the name of a figure that was taken at ten times the usual size.
pub(crate) const LARGE: &str = ".x10";

/// The shares of a figure, by their cause.
pub type Parts = BTreeMap<String, f64>;

/// The bound that a figure should keep.
#[derive(Clone, Copy)]
pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    pub name: String,
    pub value: f64,
    pub unit: String,
    pub method: String,
    pub goal: Option<String>,
    pub met: Option<bool>,
    /// What the NestedSGX paper measured on hardware.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paper: Option<String>,
    #[serde(default, skip_serializing_if = "Parts::is_empty")]
    pub parts: Parts,
}

impl Row {
    pub fn new(name: String, value: f64, unit: &str, method: String) -> Self {
        Self {
            name,
            value,
            unit: unit.into(),
            method,
            goal: None,
            met: None,
            paper: None,
            parts: Parts::new(),
        }
    }

    pub fn goal(mut self, goal: Option<Goal>) -> Self {
        (self.goal, self.met) = goal
            .map(|goal| match goal {
                Goal::AtMost(most) => (format!("at most {most}"), self.value <= most),
                Goal::AtLeast(least) => (format!("at least {least}"), self.value >= least),
            })
            .unzip();
        self
    }

    pub fn paper(mut self, figure: Option<&str>) -> Self {
        self.paper = figure.map(Into::into);
        self
    }

    pub(crate) fn parts(mut self, parts: Parts) -> Self {
        self.parts = parts;
        self.parts.retain(|_, share| *share != 0.0);
        self
    }
}

/// Something that this machine could not measure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Omission {
    pub what: String,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    version: u32,
    /// Where the figures were taken.
    #[serde(default)]
    pub machines: BTreeSet<String>,
    pub results: Vec<Row>,
    #[serde(default)]
    pub omitted: Vec<Omission>,
}

impl Default for Report {
    fn default() -> Self {
        Self {
            version: VERSION,
            machines: BTreeSet::new(),
            results: Vec::new(),
            omitted: Vec::new(),
        }
    }
}

impl Report {
    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_str(text)?;
        ensure!(
            version == VERSION,
            "it has version {version}, and this release reads version {VERSION}"
        );
        Ok(serde_json::from_str(text)?)
    }

    pub fn get(&self, name: &str) -> Option<&Row> {
        self.results.iter().find(|row| row.name == name)
    }

    /// Adds the figures of `other`, and refuses one that is there already.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        for row in other.results {
            ensure!(self.get(&row.name).is_none(), "{} is given twice", row.name);
            self.results.push(row);
        }
        self.machines.extend(other.machines);
        self.omitted.extend(other.omitted);
        Ok(())
    }

    /// Records something that could not be measured, and why.
    pub fn omit(&mut self, what: &str, why: &str) {
        self.omitted.push(Omission {
            what: what.into(),
            why: why.into(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Report {
        Report::from_json(include_str!("report-v1.json")).unwrap()
    }

    #[test]
    fn a_report_of_version_1_opens_and_a_later_one_is_refused() {
        let report = sample();
        assert_eq!(report.get("ecall.round_trips").unwrap().met, Some(true));
        let again = Report::from_json(&serde_json::to_string(&report).unwrap());
        assert_eq!(again.unwrap(), report);
        let error = Report::from_json(r#"{"version": 2}"#).unwrap_err();
        assert!(error.to_string().contains("version 2"));
    }

    #[test]
    fn a_figure_is_not_merged_twice() {
        let error = sample().merge(sample()).unwrap_err();
        assert_eq!(error.to_string(), "ecall.round_trips is given twice");
    }

    #[test]
    fn a_goal_is_met_up_to_its_bound() {
        let met = |value, goal| {
            Row::new(String::new(), value, "", String::new())
                .goal(goal)
                .met
        };
        let (most, least) = (Some(Goal::AtMost(1.0)), Some(Goal::AtLeast(1.0)));
        assert_eq!([met(1.0, most), met(1.0, least)], [Some(true); 2]);
        assert_eq!([met(1.01, most), met(0.99, least)], [Some(false); 2]);
        assert_eq!([met(f64::NAN, most), met(1.0, None)], [Some(false), None]);
    }

    #[test]
    fn the_table_shows_a_miss_at_the_larger_size_and_what_was_left_out() {
        let text = sample().to_string();
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let lines: Vec<_> = text.lines().map(words).collect();
        for line in [
            "ecall.round_trips 1 1.25 round trips at most 1 MISSED at x10",
            "ecall.time 0.0123 µs 12 µs",
            "HotCalls: they need a second vCPU",
        ] {
            assert!(lines.iter().any(|one| one == line), "{text}");
        }
        assert!(!text.contains(".x10"));
    }
}
