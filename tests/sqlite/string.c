/* What SQLite needs of a C library, beyond the kit. */
#include <stddef.h>

void *memmove(void *to, const void *from, size_t size)
{
	char *t = to;
	const char *f = from;

	for (size_t i = 0; i < size; i++)
		t[t < f ? i : size - 1 - i] = f[t < f ? i : size - 1 - i];
	return to;
}

void *memchr(const void *bytes, int byte, size_t size)
{
	for (const unsigned char *at = bytes; size--; at++)
		if (*at == (unsigned char)byte)
			return (void *)at;
	return NULL;
}

size_t strlen(const char *text)
{
	size_t length = 0;

	while (text[length])
		length++;
	return length;
}

int strncmp(const char *a, const char *b, size_t size)
{
	for (; size && *a && *a == *b; size--)
		a++, b++;
	return size ? (unsigned char)*a - (unsigned char)*b : 0;
}

int strcmp(const char *a, const char *b) { return strncmp(a, b, (size_t)-1); }
char *strchr(const char *text, int c) { return memchr(text, c, strlen(text) + 1); }

char *strrchr(const char *text, int c)
{
	for (size_t i = strlen(text) + 1; i--;)
		if (text[i] == (char)c)
			return (char *)text + i;
	return NULL;
}

static size_t span(const char *text, const char *set, int wanted)
{
	size_t length = 0;

	while (text[length] && !!strchr(set, text[length]) == wanted)
		length++;
	return length;
}

size_t strspn(const char *text, const char *set) { return span(text, set, 1); }
size_t strcspn(const char *text, const char *set) { return span(text, set, 0); }
double fabs(double value) { return __builtin_fabs(value); }
