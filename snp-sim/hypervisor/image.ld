/* A flat, position-independent image. boot.s moves it to the top of low RAM. */
ENTRY(image_start)
SECTIONS
{
	. = 0;
	.text : { KEEP(*(.boot)) *(.text .text.*) }
	.rodata : { *(.rodata .rodata.*) }
	.dynsym : { *(.dynsym) }
	.dynstr : { *(.dynstr) }
	.gnu.hash : { *(.gnu.hash) }
	.hash : { *(.hash) }
	.rela.dyn : ALIGN(8) { relocations_start = .; *(.rela.*) relocations_end = .; }
	.data.rel.ro : ALIGN(4096) { *(.data.rel.ro .data.rel.ro.*) }
	.dynamic : { *(.dynamic) }
	.got : { *(.got .got.*) }
	.data : { *(.data .data.*) . = ALIGN(8); data_end = .; }
	.bss : ALIGN(4096) { *(.bss .bss.*) . = ALIGN(4096); image_end = .; }
	/DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment .interp) }
}
