#ifndef COMPARTMENTS_H
#define COMPARTMENTS_H

#include <stdint.h>

enum compartments_function {
	/* Puts the password under a protection key. */
	LOCK,
	/* Takes a struct echo. Returns how many bytes it copied, or -1 if a key stopped it. */
	ECHO,
	/* Takes PASSWORD_BYTES, and returns whether they are the password. */
	LOG_IN,
};

/* An enclave's image is public, so a real password would arrive after attestation. */
#define PASSWORD "correct horse"
#define PASSWORD_BYTES sizeof(PASSWORD)
#define MESSAGE_BYTES 4096

struct echo {
	uint64_t length;
	char reply[2 * MESSAGE_BYTES];
};

#endif
