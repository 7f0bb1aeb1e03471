//! Where everything lies: the program, then the heap, then each thread's pages.

use anyhow::{Result, ensure};
use object::elf::{PF_R, PF_W, PF_X, PT_LOAD, R_X86_64_RELATIVE};
use object::read::elf::{ElfFile64, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, Object};

pub const PAGE: u64 = 4096;
/// As in kit/convention.h.
const SSA_FRAMES: u64 = 3;
const LARGEST: u64 = 1 << 40;

const TCS: u64 = 0x100;
const REGULAR: u64 = 0x200;
const DATA: u64 = REGULAR | 0b011;
const TCS_AEXNOTIFY: u64 = 2;

#[derive(clap::Args)]
pub struct Shape {
    #[arg(long, default_value_t = 1)]
    threads: u16,
    #[arg(long, default_value = "32K", value_parser = size)]
    stack: u64,
    #[arg(long, default_value = "0", value_parser = size)]
    heap: u64,
    #[arg(long)]
    measure_heap: bool,
    /// The least size of the address range, for an enclave that grows
    #[arg(long, default_value = "0", value_parser = size)]
    range: u64,
    /// Set AEXNOTIFY in the attributes and in each TCS
    #[arg(long)]
    aex_notify: bool,
}

fn size(text: &str) -> Result<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text)?;
    ensure!(bytes <= LARGEST, "the most is 1T");
    Ok(bytes.next_multiple_of(PAGE))
}

pub fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub struct Segment {
    pub offset: u64,
    pub size: u64,
    /// SECINFO.FLAGS.
    pub flags: u64,
    pub measured: bool,
    /// `size` bytes, or none for zeros.
    pub bytes: Option<Vec<u8>>,
}

impl Segment {
    fn zeros(offset: u64, size: u64) -> Self {
        Self {
            offset,
            size,
            flags: DATA,
            measured: true,
            bytes: None,
        }
    }

    fn with(offset: u64, size: u64, flags: u64, mut bytes: Vec<u8>) -> Self {
        bytes.resize(size as usize, 0);
        Self {
            flags,
            bytes: Some(bytes),
            ..Self::zeros(offset, size)
        }
    }
}

pub struct Layout {
    pub size: u64,
    pub heap: u64,
    pub heap_size: u64,
    /// The offset after the last page.
    pub unused: u64,
    pub threads: u64,
    pub aex_notify: bool,
    pub segments: Vec<Segment>,
}

fn program(elf: &ElfFile64<LE>) -> Result<Vec<Segment>> {
    for section in elf.elf_section_table().iter() {
        if let Some((relocations, _)) = section.rela(LE, elf.data())? {
            ensure!(
                relocations
                    .iter()
                    .all(|r| r.r_type(LE, false) == R_X86_64_RELATIVE),
                "it has relocations that the kit does not apply: link it with -static-pie"
            );
        }
    }
    let mut segments = Vec::new();
    for header in elf.elf_program_headers() {
        if header.p_type(LE) != PT_LOAD || header.p_memsz(LE) == 0 {
            continue;
        }
        let (offset, size) = (header.p_vaddr(LE), header.p_memsz(LE));
        ensure!(
            offset % PAGE == 0 && offset.max(size) <= LARGEST,
            "a segment is not page-aligned, or is too large: link it with kit/enclave.lds"
        );
        let Ok(bytes) = header.data(LE, elf.data()) else {
            anyhow::bail!("the file is cut short");
        };
        let has = |flag: u32| u64::from(header.p_flags(LE) & flag != 0);
        let flags = REGULAR | has(PF_R) | has(PF_W) << 1 | has(PF_X) << 2;
        let size = size.next_multiple_of(PAGE);
        segments.push(Segment::with(offset, size, flags, bytes.to_vec()));
    }
    Ok(segments)
}

impl Layout {
    pub fn new(file: &[u8], shape: &Shape) -> Result<Self> {
        let elf = ElfFile64::<LE>::parse(file)?;
        let mut segments = program(&elf)?;
        let heap = segments.last().map_or(0, |last| last.offset + last.size);
        segments.push(Segment {
            measured: shape.measure_heap,
            ..Segment::zeros(heap, shape.heap)
        });

        let threads = u64::from(shape.threads);
        let stack_span = PAGE + shape.stack;
        let thread_span = SSA_FRAMES * stack_span + (SSA_FRAMES + 2) * PAGE;
        let unused = heap + shape.heap + threads * thread_span;
        let size = unused.max(shape.range).next_power_of_two();
        for index in 0..threads {
            let start = heap + shape.heap + index * thread_span;
            let stacks = (0..SSA_FRAMES).map(|n| start + n * stack_span + PAGE);
            segments.extend(stacks.map(|offset| Segment::zeros(offset, shape.stack)));

            let tcs = start + SSA_FRAMES * stack_span;
            let (ssa, own) = (tcs + PAGE, tcs + (1 + SSA_FRAMES) * PAGE);
            let flags = if shape.aex_notify { TCS_AEXNOTIFY } else { 0 };
            let (nssa, entry, limits) = (SSA_FRAMES << 32, elf.entry(), 0xfff << 32 | 0xfff);
            let fields = [0, flags, ssa, nssa, entry, 0, own, own, limits];
            segments.push(Segment::with(tcs, PAGE, TCS, words(&fields)));
            segments.push(Segment::zeros(ssa, SSA_FRAMES * PAGE));
            // `struct thread` in kit/runtime.c.
            let fields = [0, stack_span, index, tcs, size, heap, shape.heap, unused];
            segments.push(Segment::with(own, PAGE, DATA, words(&fields)));
        }
        segments.retain(|segment| segment.size != 0);
        Ok(Self {
            size,
            heap,
            heap_size: shape.heap,
            unused,
            threads,
            aex_notify: shape.aex_notify,
            segments,
        })
    }
}
