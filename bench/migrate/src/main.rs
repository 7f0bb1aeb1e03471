//! The host's part of `make bench-migrate`.

mod client;
mod results;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::json;

#[derive(Parser)]
enum Command {
    /// Run a workload's steps while it moves, which is over when stdin ends, and print what was seen
    Client {
        /// The server's port on 127.0.0.1 before the move
        from: u16,
        /// And after it
        to: u16,
    },
    /// Print the results of recorded moves. Fails if a count misses its goal, but never for a time
    Judge {
        /// Write them here too, as JSON
        #[arg(long)]
        output: PathBuf,
        #[arg(required = true)]
        records: Vec<PathBuf>,
    },
}

fn read(path: &Path) -> Result<Vec<results::Move>> {
    let bytes = fs::read(path)?;
    let moves = serde_json::Deserializer::from_slice(&bytes).into_iter();
    Ok(moves.collect::<Result<_, _>>()?)
}

fn judge(records: &[PathBuf], output: &Path) -> Result<()> {
    let mut moves = Vec::new();
    for path in records {
        moves.extend(read(path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    let rows = results::of(&moves)?;
    for row in &rows {
        println!("{row}");
    }
    let text = format!("{:#}\n", json!({ "version": 1, "results": rows }));
    fs::write(output, text).with_context(|| format!("cannot write {}", output.display()))?;
    let missed = rows.iter().filter(|row| row.is_missed_count()).count();
    ensure!(missed == 0, "{missed} of the counts missed their goal");
    Ok(())
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Client { from, to } => {
            println!("{}", json!(client::watch_a_move([from, to])?));
            Ok(())
        }
        Command::Judge { output, records } => judge(&records, &output),
    }
}
