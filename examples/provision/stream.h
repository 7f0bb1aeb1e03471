/* Whole structures to and from files and sockets. Each function ends the program if it fails. */
#ifndef PROVISION_STREAM_H
#define PROVISION_STREAM_H

#include <err.h>
#include <stdio.h>

static inline void take(FILE *from, void *bytes, size_t size, const char *what)
{
	if (fread(bytes, size, 1, from) != 1)
		errx(1, "cannot read %s: %s", what, feof(from) ? "it ends early" : "read error");
}

static inline void give(FILE *to, const void *bytes, size_t size, const char *what)
{
	if (fwrite(bytes, size, 1, to) != 1 || fflush(to))
		err(1, "cannot write %s", what);
}

/* Reads a file that has exactly this size. */
static inline void take_file(const char *path, void *bytes, size_t size)
{
	FILE *file = fopen(path, "rb");

	if (!file)
		err(1, "%s", path);
	if (fread(bytes, size, 1, file) != 1 || getc(file) != EOF)
		errx(1, "%s must have exactly %zu bytes", path, size);
	fclose(file);
}

#endif
