/* launch::IMAGE, seen through paging::IMAGE_BASE. The file is the whole image, zeroed data too. */
ENTRY(launch_entry)

/* The prebuilt `core` and `alloc` name these. Nothing unwinds, so nothing calls them. */
rust_eh_personality = launch_entry;
_Unwind_Resume = launch_entry;

SECTIONS {
    . = 0xffffffff88003000;
    .text : { KEEP(*(.text.entry)) *(.text .text.*) }
    . = ALIGN(4096);
    image_rodata = .;
    .guards : { guards = .; KEEP(*(.guards)) guards_end = .; }
    .rodata : { *(.rodata .rodata.*) *(.data.rel.ro .data.rel.ro.*) *(.got .got.*) }
    . = ALIGN(4096);
    image_data = .;
    .data : { *(.data .data.*) *(.bss .bss.*) . = ALIGN(4096); }
    image_end = .;
    ASSERT(launch_entry == 0xffffffff88003000, "the image does not begin with its entry point")
    ASSERT(. <= 0xffffffff883ff000, "the firmware does not fit in launch::IMAGE")
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment) }
}
