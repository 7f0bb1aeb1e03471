//! QEMU's ACPI table loader: a script that says where files go and how they point at each other.

use core::fmt;
use zerocopy::FromBytes;

pub const SCRIPT: &str = "etc/table-loader";
const RSDP: &[u8] = b"etc/acpi/rsdp";

const ALLOCATE: u32 = 1;
const ADD_POINTER: u32 = 2;
const ADD_CHECKSUM: u32 = 3;
const COMMAND_BYTES: usize = 128;
const NAME_BYTES: usize = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadTables;

impl fmt::Display for BadTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the host's ACPI tables are missing, too large or malformed")
    }
}

#[derive(Clone, Copy, Default)]
struct Placed<'a> {
    name: &'a [u8],
    start: usize,
    end: usize,
}

fn name(field: &[u8]) -> &[u8] {
    field[..NAME_BYTES]
        .split(|&byte| byte == 0)
        .next()
        .unwrap_or_default()
}

fn number(field: &[u8]) -> usize {
    u32::read_from_prefix(field).map_or(0, |(number, _)| number as usize)
}

/// Runs `script`, with `memory` lying at the page-aligned address `base`. `read` copies a file to
/// the start of a slice and gives its size. Returns the address of the RSDP.
pub fn load(
    script: &[u8],
    memory: &mut [u8],
    base: u64,
    mut read: impl FnMut(&[u8], &mut [u8]) -> Option<usize>,
) -> Result<u64, BadTables> {
    let mut files = [Placed::default(); 16];
    let (mut count, mut used) = (0, 0usize);
    let find = |files: &[Placed<'_>], wanted: &[u8]| {
        files
            .iter()
            .find(|file| file.name == wanted)
            .map(|file| file.start..file.end)
            .ok_or(BadTables)
    };

    for command in script.chunks_exact(COMMAND_BYTES) {
        let (file, rest) = (name(&command[4..]), &command[4 + NAME_BYTES..]);
        match number(command) as u32 {
            ALLOCATE => {
                let start = used.next_multiple_of(number(rest).max(1));
                used = start
                    + memory
                        .get_mut(start..)
                        .and_then(|free| read(file, free))
                        .ok_or(BadTables)?;
                *files.get_mut(count).ok_or(BadTables)? = Placed {
                    name: file,
                    start,
                    end: used,
                };
                count += 1;
            }
            ADD_POINTER => {
                let target = base + find(&files[..count], name(rest))?.start as u64;
                let (offset, size) = (
                    number(&rest[NAME_BYTES..]),
                    usize::from(rest[NAME_BYTES + 4]),
                );
                let table = &mut memory[find(&files[..count], file)?];
                let pointer = table
                    .get_mut(offset..offset + size)
                    .filter(|_| size <= 8)
                    .ok_or(BadTables)?;
                let mut value = [0; 8];
                value[..size].copy_from_slice(pointer);
                let value = u64::from_le_bytes(value).wrapping_add(target);
                pointer.copy_from_slice(&value.to_le_bytes()[..size]);
            }
            ADD_CHECKSUM => {
                let [offset, start, length] = [0, 4, 8].map(|at| number(&rest[at..]));
                let table = &mut memory[find(&files[..count], file)?];
                let summed = table.get(start..start + length).ok_or(BadTables)?;
                let sum = summed.iter().fold(0u8, |sum, &byte| sum.wrapping_add(byte));
                let checksum = table.get_mut(offset).ok_or(BadTables)?;
                *checksum = checksum.wrapping_sub(sum);
            }
            // Padding, or a request to tell a device an address, which is private memory to it.
            _ => {}
        }
    }
    Ok(base + find(&files[..count], RSDP)?.start as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLES: &[u8] = b"etc/acpi/tables";

    fn command(kind: u32, names: &[&[u8]], numbers: &[u32]) -> Vec<u8> {
        let mut bytes = kind.to_le_bytes().to_vec();
        for name in names {
            bytes.extend(name.iter().chain(&[0; NAME_BYTES]).take(NAME_BYTES));
        }
        bytes.extend(numbers.iter().flat_map(|number| number.to_le_bytes()));
        bytes.resize(COMMAND_BYTES, 0);
        bytes
    }

    fn run(more: &[Vec<u8>], memory: &mut [u8]) -> Result<u64, BadTables> {
        let script = [
            command(ALLOCATE, &[RSDP], &[16]),
            command(ALLOCATE, &[TABLES], &[64]),
            more.concat(),
        ];
        load(&script.concat(), memory, 0x7000, |name, to| {
            let file: &[u8] = if name == RSDP {
                &[0, 7, 7, 7, 0x10, 0, 0, 0]
            } else {
                &[1; 32]
            };
            to.get_mut(..file.len())?.copy_from_slice(file);
            Some(file.len())
        })
    }

    #[test]
    fn files_are_placed_linked_and_summed() {
        let mut memory = [0; 96];
        let commands = [
            command(ADD_POINTER, &[RSDP, TABLES], &[4, 4]),
            command(ADD_CHECKSUM, &[RSDP], &[0, 0, 8]),
        ];
        assert_eq!(run(&commands, &mut memory), Ok(0x7000));
        assert_eq!(memory[4..8], 0x7050u32.to_le_bytes());
        assert_eq!(
            memory[..8]
                .iter()
                .fold(0u8, |sum, &byte| sum.wrapping_add(byte)),
            0
        );
        assert_eq!(memory[64..], [1; 32]);
    }

    #[test]
    fn a_script_cannot_reach_outside_its_files() {
        for bad in [
            command(ADD_POINTER, &[RSDP, TABLES], &[5, 4]),
            command(ADD_POINTER, &[TABLES, RSDP], &[0, 9]),
            command(ADD_POINTER, &[RSDP, b"absent"], &[0, 4]),
            command(ADD_CHECKSUM, &[RSDP], &[8, 0, 8]),
            command(ADD_CHECKSUM, &[RSDP], &[0, u32::MAX, u32::MAX]),
            command(ALLOCATE, &[TABLES], &[u32::MAX]),
        ] {
            assert_eq!(run(&[bad], &mut [0; 96]), Err(BadTables));
        }
        assert_eq!(run(&[], &mut [0; 95]), Err(BadTables));
    }
}
