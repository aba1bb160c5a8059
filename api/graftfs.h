/* Reads the tensors of a graftfs view in the caller's process, with no mount and no copy on disk.
 *
 * Every function is thread-safe, except that no other call may use a view while it is closed.
 * The library installs no signal handler, changes no limit and prints nothing. A fork waits for the
 * calls that are under way, and the child can go on using its views.
 */
#ifndef GRAFTFS_H
#define GRAFTFS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct graftfs_view graftfs_view;

/* A tensor as the view's files would store it. It lives as long as its view. */
typedef struct graftfs_tensor {
  const char* name;  /* UTF-8. */
  const char* dtype; /* As safetensors or GGUF names it, such as "BF16", "F8_E4M3" or "Q4_K". */
  const uint64_t* shape;
  size_t rank;
  uint64_t size; /* In bytes. */
  /* The index of the first tensor that the same computation makes, such as the codes beside their
   * scales. Tensors of one group cost least if one call reads them all. */
  size_t group;
  int is_computed; /* 0 if its bytes are only moved. */
} graftfs_tensor;

/* A run of one tensor's bytes, in row-major order. */
typedef struct graftfs_part {
  size_t tensor; /* An index into graftfs_tensors. */
  uint64_t offset, size;
  /* Where the bytes go. If it is null, graftfs_read sets it to writable memory that is aligned for
   * the dtype and outlives the view, and that graftfs_free releases. For bytes that are only
   * moved, that memory may be a private mapping of the source. */
  void* data;
} graftfs_part;

typedef enum graftfs_level { GRAFTFS_DEBUG, GRAFTFS_INFO, GRAFTFS_WARNING } graftfs_level;

const char* graftfs_version(void);

/* Why this thread's last call failed. The text lasts until its next call. */
const char* graftfs_error(void);

/* Takes the oldest warning or note that no thread has taken, or returns null if there is none.
 * The text lasts until this thread takes another. */
const char* graftfs_next_message(graftfs_level* level);

/* The line that shows how far a download or a hash has got, or "" if none is under way. Ask for it
 * from another thread than the one that waits. The text lasts until this thread asks again. */
const char* graftfs_progress(void);

/* Plans one view. `words` are a target and its flags as on the command line, such as
 * {"./base", "--quantize", "fp8"}. The flag --store also keeps what is computed in the cache.
 * If the target is "-", `recipe` is its text. Returns null on failure. */
graftfs_view* graftfs_open(const char* const* words, size_t count, const char* recipe);
void graftfs_close(graftfs_view* view);

/* The tensors, in the order of the view's files and of their bytes. */
const graftfs_tensor* graftfs_tensors(const graftfs_view* view, size_t* count);

/* 64 hexadecimal digits. Views with the same digest have the same tensors. */
const char* graftfs_digest(const graftfs_view* view);

/* The functions that return an int return 0, or -1 on failure. */

/* Fills the parts, on every core, and computes only the rows that they touch. If it fails, as it
 * does once a source has changed, it has allocated nothing and the caller's memory is undefined. */
int graftfs_read(graftfs_view* view, graftfs_part* parts, size_t count);
void graftfs_free(void* data);

/* Fails if a source has changed since the view was opened. A private mapping shows such a change,
 * so call this after the last use of memory that graftfs_read has allocated. */
int graftfs_check(graftfs_view* view);

/* Writes the view's thin folder, which must be new or empty. */
int graftfs_write_thin_folder(graftfs_view* view, const char* folder);

/* How many bytes this process has computed for the view, repeats included. */
uint64_t graftfs_computed_bytes(const graftfs_view* view);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
