//! Checks that a host can run the simulator, or that a guest can run enclaves.

mod guest;
mod host;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Host,
    Guest,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Something that most programs do without.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub cure: Option<String>,
}

/// What is wrong, and what to do about it.
struct Problem {
    detail: String,
    cure: String,
}

type Finding = Result<String, Problem>;

fn problem(detail: impl ToString, cure: impl ToString) -> Problem {
    Problem {
        detail: detail.to_string(),
        cure: cure.to_string(),
    }
}

impl Check {
    /// `severity` is the status if there is a problem.
    fn new(name: &'static str, severity: Status, finding: Finding) -> Self {
        match finding {
            Ok(detail) => Self {
                name,
                status: Status::Ok,
                detail,
                cure: None,
            },
            Err(Problem { detail, cure }) => Self {
                name,
                status: severity,
                detail,
                cure: Some(cure),
            },
        }
    }
}

impl Role {
    /// A guest is a machine that runs above an SVSM. Any other can be a host of the simulator.
    pub fn detect() -> Self {
        match guest::vmpl() {
            Some(1..) => Self::Guest,
            _ => Self::Host,
        }
    }

    pub fn check(self) -> anyhow::Result<Vec<Check>> {
        match self {
            Self::Host => host::check(),
            Self::Guest => Ok(guest::check()),
        }
    }
}
