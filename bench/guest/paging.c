/* EWB and ELDU, provoked by an EPC limit on a cgroup of our own, which leaves other enclaves alone. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "nestedsgx.h"
#include "sample.h"
#include "subject.h"

#define CGROUPS "/sys/fs/cgroup"
#define LIMITS "/sys/module/nestedsgx/parameters/cgroup_limits"
/* In pages: the least limit, and the least at which the driver evicts a whole batch at a time. */
#define LEAST_LIMIT 64
#define ROOMY_LIMIT 2048
#define EVICTION_BATCH 256

static char folder[] = CGROUPS "/nestedsgx-bench.XXXXXX";
static int limits;

static void limit_to(long pages)
{
	MUST(dprintf(limits, "%s %ld", folder + sizeof(CGROUPS) - 1, pages * SGX_PAGE) > 0);
}

static long resident(int fd)
{
	struct nestedsgx_enclave_info info = { 0 };

	MUST(!ioctl(fd, NESTEDSGX_IOC_ENCLAVE_INFO, &info));
	return info.resident;
}

/* A lowered limit takes hold when one more page is added. */
static void ewb(long pages)
{
	struct blank blank = blank_open();

	blank_create(&blank);
	blank_add(&blank, pages ? ROOMY_LIMIT - EVICTION_BATCH + pages : 0, false);
	limit_to(ROOMY_LIMIT);
	start();
	blank_add(&blank, 1, false);

	/* This adds that page if the driver has only gathered it, so every sample has one EADD. */
	long left = resident(blank.fd);

	stop();
	operations_were(blank.pages - left);
	limit_to(0);
	close(blank.fd);
}

/* Reading backwards, the enclave gets no read-ahead. */
static void eldu(long pages)
{
	struct blank blank = blank_open();
	struct enclave e;

	load_warm(&e, HEAP_IMAGE);
	/* The first use of the heap's mapping is a fault of its own. */
	perform(&e, DO_READ_BACKWARDS, 1);
	blank_create(&blank);
	limit_to(LEAST_LIMIT);
	blank_add(&blank, pages ? 1 : 0, false);
	limit_to(0);
	perform(&e, DO_READ_BACKWARDS, 0);

	long before = resident(e.fd);

	start();
	perform(&e, DO_READ_BACKWARDS, pages);
	stop();
	operations_were(resident(e.fd) - before);
	close(blank.fd);
	enclave_destroy(&e);
}

static _Noreturn void measure_in_cgroup(void)
{
	int members = openat(open(folder, O_PATH), "cgroup.procs", O_WRONLY);

	MUST(members >= 0 && write(members, "0", 1) == 1);
	measure("ewb", EVICTION_BATCH, ewb);
	measure("eldu", 100, eldu);
	exit(0);
}

void measure_paging(void)
{
	int status;

	limits = open(LIMITS, O_WRONLY | O_CLOEXEC);
	if (limits < 0 || access(CGROUPS "/cgroup.procs", W_OK) || !mkdtemp(folder)) {
		omit("EBLOCK, EWB and ELDU", "limiting the EPC needs root, and cgroup v2 at " CGROUPS);
		return;
	}
	MUST(!fflush(stdout));
	pid_t child = fork();

	if (!child)
		measure_in_cgroup();
	MUST(child > 0 && waitpid(child, &status, 0) == child);
	limit_to(0);
	MUST(!rmdir(folder));
	if (status)
		errx(1, "measuring EWB and ELDU failed");
}
