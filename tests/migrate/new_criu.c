/* The plugin under a stand-in for CRIU 3.19 and later. The other tests have Debian 12's CRIU 3.17. */
#include <sys/mman.h>

#include "../../migrate/criu/plugin.c"
#include "case.h"

static int images, enclave, resets;

int criu_get_image_dir(void) { return images; }
void filemap_ctx_init(bool auto_close) { resets += !auto_close; }
void filemap_ctx_fini(void) {}

int inherit_fd_lookup_id(char *name)
{
	(void)name;
	return dup(enclave);
}

void print_on_level(unsigned int level, const char *format, ...)
{
	FAIL("the plugin logged at level %u: %s", level, format);
}

CASE(each_mapping_gets_a_descriptor_that_criu_may_close)
{
	char folder[] = "/tmp/images-XXXXXX";
	int first, second;
	uint64_t offset;
	FILE *layout;

	CHECK(mkdtemp(folder) && (images = open(folder, O_DIRECTORY)) >= 0);
	CHECK((enclave = memfd_create("enclave", 0)) >= 0 && (layout = open_image("nestedsgx-layout", true)));
	fprintf(layout, "%d 4096 7 0\n%d 8192 7 0\n", getpid(), getpid());
	CHECK(!fclose(layout));
	CHECK_EQ(restore_mapping("", 4096, 0, &offset, &first), 1);
	CHECK_EQ(restore_mapping("", 8192, 0, &offset, &second), 1);
	CHECK(!unlinkat(images, "nestedsgx-layout", 0) && !rmdir(folder));
	CHECK(!close(first) && !close(second) && !close(enclave));
	CHECK_EQ(resets, 2);
}
