//! Turns an ELF file that was linked with the kit into an image that the kit's loader reads.

mod layout;
mod signature;

use anyhow::{Context, Result};
use clap::Parser;
use layout::{Layout, PAGE};
use std::{fs, path::PathBuf};

/// Lay out, measure and sign an enclave.
#[derive(Parser)]
struct Args {
    elf: PathBuf,
    #[arg(short, long)]
    output: PathBuf,
    /// A PEM key from `openssl genrsa -3 3072`
    #[arg(long)]
    key: PathBuf,
    #[command(flatten)]
    shape: layout::Shape,
    #[command(flatten)]
    identity: signature::Identity,
}

/// `struct image` in kit/host.h, then the pages that are not all zeros.
fn encode(layout: &Layout, sigstruct: &[u8]) -> Vec<u8> {
    let mut file = b"SGXKIT01".to_vec();
    let count = layout.segments.len() as u64;
    let Layout {
        size,
        heap,
        heap_size,
        unused,
        threads,
        ..
    } = *layout;
    file.extend(layout::words(&[
        size, heap, heap_size, unused, threads, count,
    ]));
    file.extend(sigstruct);

    let start = (file.len() as u64 + 40 * count).next_multiple_of(PAGE);
    let mut pages = Vec::<u8>::new();
    for s in &layout.segments {
        let at = s.bytes.as_ref().map_or(0, |_| start + pages.len() as u64);
        let measured = s.measured.into();
        file.extend(layout::words(&[s.offset, s.size, s.flags, measured, at]));
        pages.extend(s.bytes.iter().flatten());
    }
    file.resize(start as usize, 0);
    file.extend(pages);
    file
}

fn main() -> Result<()> {
    let args = Args::parse();
    let read =
        |path: &PathBuf| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let layout = Layout::new(&read(&args.elf)?, &args.shape)
        .with_context(|| format!("cannot lay out {}", args.elf.display()))?;
    let sigstruct = signature::sign(&layout, &args.identity, &read(&args.key)?)
        .with_context(|| format!("cannot sign with {}", args.key.display()))?;
    fs::write(&args.output, encode(&layout, sigstruct.as_ref()))
        .with_context(|| format!("cannot write {}", args.output.display()))
}
