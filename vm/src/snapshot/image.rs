//! A snapshot as a file.
//!
//! After [`MAGIC`] come records. Each has a place and a length, as 64-bit little-endian numbers,
//! and that many bytes. The place is an offset in RAM, whose pages of zeros are left out. The last
//! record has the devices' state instead, and is followed by the CRC-32 of the records.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use crc32fast::Hasher;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::Snapshot;

const MAGIC: &[u8; 21] = b"nestedsgx-snapshot 1\n";
const DEVICES: u64 = u64::MAX;
const PAGE: usize = 4096;
/// The most RAM in one record, which thus stays in the processor's cache while it is copied.
const PIECE: u64 = 256 << 10;
const LONGEST_RECORD: u64 = 64 << 20;

/// Calls `visit` with each run of pages that are not all zeros, and its offset.
fn visit_data(memory: &File, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
    let (mut buffer, mut end) = (vec![0; PIECE as usize], 0);
    loop {
        let start = match seek(memory, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(memory, SeekFrom::Hole(start))?;
        for mut offset in (start..end).step_by(PIECE as usize) {
            let mut rest = &mut buffer[..(end - offset).min(PIECE) as usize];
            memory.read_exact_at(rest, offset)?;
            while !rest.is_empty() {
                let is_zeros = |page: &[u8]| page == [0; PAGE];
                let skipped = is_zeros(&rest[..PAGE]);
                let alike = rest.chunks(PAGE).take_while(|it| is_zeros(it) == skipped);
                let length = alike.count() * PAGE;
                let run;
                (run, rest) = rest.split_at_mut(length);
                if !skipped {
                    visit(offset, run)?;
                }
                offset += length as u64;
            }
        }
    }
}

pub fn write(snapshot: &Snapshot, file: &File) -> Result<()> {
    let (mut file, mut checksum) = (BufWriter::new(file), Hasher::new());
    file.write_all(MAGIC)?;
    let mut record = |place: u64, bytes: &[u8]| {
        for part in [
            &place.to_le_bytes(),
            &(bytes.len() as u64).to_le_bytes(),
            bytes,
        ] {
            checksum.update(part);
            file.write_all(part)?;
        }
        Ok(())
    };
    visit_data(&snapshot.memory, &mut record)?;
    record(DEVICES, &snapshot.devices)?;
    file.write_all(&checksum.finalize().to_le_bytes())?;
    Ok(file.flush()?)
}

fn read_array<const N: usize>(mut file: &File) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Reads a snapshot into `memory`, which must be empty and of its size.
pub fn read(mut file: File, memory: File) -> Result<Snapshot> {
    ensure!(read_array(&file)? == *MAGIC, "not a snapshot");
    let (mut bytes, mut checksum) = (Vec::new(), Hasher::new());
    loop {
        let header = read_array(&file)?;
        checksum.update(&header);
        let header = u128::from_le_bytes(header);
        let (place, length) = (header as u64, (header >> 64) as u64);
        ensure!(length <= LONGEST_RECORD, "the snapshot is damaged");
        bytes.resize(length as usize, 0);
        file.read_exact(&mut bytes)?;
        checksum.update(&bytes);
        if place == DEVICES {
            break;
        }
        memory.write_all_at(&bytes, place)?;
    }
    let is_whole = read_array(&file)? == checksum.finalize().to_le_bytes();
    ensure!(is_whole, "the snapshot is damaged");
    Ok(Snapshot {
        memory,
        devices: bytes,
    })
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    const SIZE: usize = 1 << 20;

    fn file_of(bytes: &[u8]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        file
    }

    fn contents(mut file: &File) -> Vec<u8> {
        let mut bytes = Vec::new();
        file.rewind().unwrap();
        file.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn load(image: &[u8]) -> Result<Snapshot> {
        let memory = file_of(&[]);
        memory.set_len(SIZE as u64).unwrap();
        read(file_of(image), memory)
    }

    /// Some RAM, and its image.
    fn sample() -> (Vec<u8>, Vec<u8>) {
        let mut ram = vec![0; SIZE];
        for at in [0, PIECE as usize - 1, PIECE as usize, SIZE - 1] {
            ram[at] = 1 + at as u8 % 7;
        }
        let snapshot = Snapshot {
            memory: file_of(&ram),
            devices: b"devices".into(),
        };
        let image = file_of(&[]);
        write(&snapshot, &image).unwrap();
        (ram, contents(&image))
    }

    #[test]
    fn a_snapshot_comes_back_whole_and_its_zeros_take_no_room() {
        let (ram, image) = sample();
        assert!(image.len() < 5 * PAGE);
        let snapshot = load(&image).unwrap();
        assert!(contents(&snapshot.memory) == ram);
        assert_eq!(snapshot.devices, b"devices");
    }

    #[test]
    fn a_damaged_or_short_file_is_refused() {
        let (_, image) = sample();
        for at in (0..64).chain(image.len() - 64..image.len()).chain([PAGE]) {
            let mut damaged = image.clone();
            damaged[at] ^= 0x10;
            assert!(load(&damaged).is_err(), "a change at {at}");
            assert!(load(&image[..at]).is_err(), "{at} bytes");
        }
    }
}
