/* launch::STUB. The launch zeroes what the file leaves out. */
ENTRY(stub_entry)

/* The prebuilt `core` names this. Nothing unwinds, so nothing calls it. */
rust_eh_personality = stub_entry;

SECTIONS {
    . = 0x8605000;
    .text : { KEEP(*(.text.entry)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) *(.data.rel.ro .data.rel.ro.*) *(.got .got.*) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
    ASSERT(. <= 0x8630000, "the stub does not fit in launch::STUB")
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment) }
}
