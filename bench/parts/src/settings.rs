//! The environment variables that set a benchmark's size.

use anyhow::{Context, Result, ensure};
use std::env;
use std::path::PathBuf;

/// The words of a variable.
pub fn words(name: &str, default: &str) -> Vec<String> {
    let text = env::var(name).unwrap_or(default.into());
    text.split_whitespace().map(String::from).collect()
}

/// The words of a variable, each of which must be one of `known`.
pub fn choices(name: &str, default: &str, known: &[&str]) -> Result<Vec<String>> {
    let chosen = words(name, default);
    let are_known = chosen.iter().all(|word| known.contains(&word.as_str()));
    ensure!(
        are_known && !chosen.is_empty(),
        "{name} takes some of: {}",
        known.join(" ")
    );
    Ok(chosen)
}

/// The numbers of a variable, each above 0.
pub fn numbers(name: &str, default: &str) -> Result<Vec<u64>> {
    let number = |word: &String| word.parse().ok().filter(|&number| number > 0);
    let numbers: Option<_> = words(name, default).iter().map(number).collect();
    numbers.with_context(|| format!("{name} takes whole numbers above 0"))
}

/// The one number of a variable.
pub fn number(name: &str, default: u64) -> Result<u64> {
    let numbers = numbers(name, &default.to_string())?;
    ensure!(numbers.len() == 1, "{name} takes one number");
    Ok(numbers[0])
}

/// The path in a variable, if that is set.
pub fn path(name: &str) -> Option<PathBuf> {
    let path = env::var_os(name).filter(|it| !it.is_empty())?;
    Some(nestedsgx_rig::root().join(path))
}
