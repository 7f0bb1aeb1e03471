/* An enclave's own code and data, from offset 0. The signer adds the heap and the threads. */
ENTRY(enclave_entry)

PHDRS {
	rodata PT_LOAD FILEHDR PHDRS FLAGS(4);
	text PT_LOAD FLAGS(5);
	data PT_LOAD FLAGS(6);
}

SECTIONS {
	. = SIZEOF_HEADERS;
	.rela.dyn : {
		HIDDEN(relocations_start = .);
		*(.rela*)
		HIDDEN(relocations_end = .);
	} :rodata
	.rodata : { *(.rodata*) } :rodata
	. = ALIGN(4096);
	.text : { *(.text*) } :text
	. = ALIGN(4096);
	.data : { *(.data*) *(.got*) } :data
	.bss : { *(.bss*) *(COMMON) } :data
	/DISCARD/ : { *(.comment) *(.note*) *(.eh_frame*) }
}
