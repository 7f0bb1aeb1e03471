//! The call tables of a bridge. They are read from edger8r's output rather than from the EDL file,
//! because only edger8r knows the numbers that imported calls get.

use anyhow::{Context, Result, ensure};

pub struct Ecall {
    pub name: String,
    pub private: bool,
    pub switchless: bool,
}

pub struct Ocall {
    pub name: String,
    pub switchless: bool,
    /// For each ECALL, whether it may be made during this OCALL.
    pub allows: Vec<bool>,
    pub parameters: Vec<String>,
}

/// Both lists are in the order of the calls' numbers.
pub struct Bridge {
    pub ecalls: Vec<Ecall>,
    pub ocalls: Vec<Ocall>,
}

impl Bridge {
    /// Reads the text of `NAME_t.c`.
    pub fn parse(text: &str) -> Result<Self> {
        let ecalls: Vec<Ecall> = rows(text, "g_ecall_table")?
            .map(|row| ecall(&row).with_context(|| format!("unknown ECALL entry {row:?}")))
            .collect::<Result<_>>()?;
        ensure!(!ecalls.is_empty(), "it has no ECALL");

        let proxies = proxies(text, "sgx_ocall")?;
        let allowed: Vec<Vec<&str>> = rows(text, "g_dyn_entry_table")?.collect();
        ensure!(
            proxies.len() == allowed.len() && allowed.iter().all(|row| row.len() == ecalls.len()),
            "g_dyn_entry_table does not match its calls"
        );
        let ocalls = proxies
            .into_iter()
            .zip(allowed)
            .map(|((name, switchless), row)| Ocall {
                name: name.to_owned(),
                switchless,
                allows: row.iter().map(|&cell| cell != "0").collect(),
                parameters: parameters(text, name),
            })
            .collect();
        Ok(Self { ecalls, ocalls })
    }

    /// Checks that the text of `NAME_u.c` numbers the same calls in the same way.
    pub fn check_untrusted(&self, text: &str) -> Result<()> {
        // With --use-prefix the ECALLs' proxies begin with the enclave's name, as OCALLs always do.
        let ecalls = proxies(text, "sgx_ecall")?;
        ensure!(
            ecalls.len() == self.ecalls.len()
                && (ecalls.iter().zip(&self.ecalls)).all(|(u, t)| u.0.ends_with(&t.name)),
            "their ECALLs differ"
        );
        let ocalls: Vec<&str> = (text.lines().map(str::trim))
            .filter_map(|line| line.strip_prefix("(void*)")?.strip_suffix(','))
            .collect();
        ensure!(
            ocalls.len() == self.ocalls.len()
                && (ocalls.iter().zip(&self.ocalls)).all(|(u, t)| u.ends_with(&t.name)),
            "their OCALLs differ"
        );
        Ok(())
    }
}

/// The cells of each line of the form `{a, b, c},` in a table's initialiser.
fn rows<'a>(text: &'a str, table: &str) -> Result<impl Iterator<Item = Vec<&'a str>>> {
    let (_, rest) = text
        .split_once(&format!("}} {table} = {{"))
        .with_context(|| format!("it does not define {table}"))?;
    Ok((rest.lines().map(str::trim))
        .take_while(|&line| line != "};")
        .filter_map(|line| line.strip_prefix('{')?.strip_suffix("},"))
        .map(|row| {
            (row.split(',').map(str::trim))
                .filter(|cell| !cell.is_empty())
                .collect()
        }))
}

/// The names of a call's parameters, from the structure that carries them across.
fn parameters(text: &str, call: &str) -> Vec<String> {
    let head = format!("typedef struct ms_{call}_t {{");
    (text.lines().map(str::trim).skip_while(|&line| line != head))
        .take_while(|line| !line.starts_with('}'))
        .filter_map(|line| {
            line.strip_suffix(';')?
                .rsplit(' ')
                .next()?
                .strip_prefix("ms_")
        })
        .filter(|&name| name != "retval")
        .map(str::to_owned)
        .collect()
}

fn ecall(row: &[&str]) -> Option<Ecall> {
    let [function, private, switchless] = row else {
        return None;
    };
    Some(Ecall {
        name: function.strip_prefix("(void*)(uintptr_t)sgx_")?.to_owned(),
        private: *private != "0",
        switchless: *switchless != "0",
    })
}

/// The functions that cross by `gate`, each with whether it takes the SDK's switchless way.
fn proxies<'a>(text: &'a str, gate: &str) -> Result<Vec<(&'a str, bool)>> {
    let mut found = Vec::new();
    let mut function = "";
    for line in text.lines() {
        if line.starts_with("sgx_status_t ") {
            let head = line.split('(').next().unwrap_or_default();
            function = head.split_whitespace().last().unwrap_or_default();
        }
        let call = line.trim().strip_prefix("status = ");
        let Some(call) = call.and_then(|call| call.strip_prefix(gate)) else {
            continue;
        };
        let number = call.split(['(', ',']).find_map(|s| s.trim().parse().ok());
        ensure!(number == Some(found.len()), "{function} is out of order");
        found.push((function, call.starts_with("_switchless")));
    }
    Ok(found)
}
