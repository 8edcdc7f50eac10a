/* Controls of the simulated CUDA driver, for tests of code that uses CUDA.
 *
 * lib/simulator/libcuda.so.1 exports these functions beside the driver's own. Link that library,
 * or look them up in it (ctypes.CDLL("libcuda.so.1")). All are thread-safe and act on the calling
 * process. Those that return int return a CUresult. See docs/internals/contributing.md. */
#ifndef MOORAGE_SIMULATOR_H
#define MOORAGE_SIMULATOR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Time ----
 * A stream runs its work as it is queued, unless it is held. Each kernel, memset, copy, host
 * function, prefetch, event record and wait is one step. A call that blocks (a synchronise, a plain
 * copy, cuMemFree) runs the held work that it waits for and no more; the streams stay held.
 *
 * `stream` is a CUstream; the default streams are those of the current context. A destroyed stream
 * may be named until cuStreamCreate gives its handle out again. */

int moorage_sim_hold(void* stream);
/* Lets a held stream run up to `steps` of the steps now queued. A step that waits for another held
 * stream runs when that one gets there. Settles. */
int moorage_sim_advance(void* stream, size_t steps);
/* Ends the hold. Settles. */
int moorage_sim_release(void* stream);
/* Ends every hold, those of destroyed streams too. Settles. */
void moorage_sim_release_all(void);
/* For the rest of the process every stream, a library's own too, falls behind the host as on a GPU:
 * a thread runs a few steps of a random one that is not held, some thousand times a second. */
void moorage_sim_lag(uint64_t seed);
/* Host functions and destructors of user objects run on another thread, as on a GPU. This waits
 * until none is running. */
void moorage_sim_settle(void);
/* Steps queued and not yet done; 0 for an unknown stream. */
size_t moorage_sim_pending(void* stream);
/* Queues a step that stands for a kernel: it uses the range, changes nothing there, and then adds
 * one to `*runs`, atomically, unless that is null. It can be captured. */
int moorage_sim_use(void* stream, uint64_t address, uint64_t bytes, uint64_t* runs);
/* 1 if a queued step of any stream reads or writes part of this range, else 0. What a kernel will
 * use is not known. */
int moorage_sim_range_busy(uint64_t address, uint64_t bytes);

/* ---- Kernels ----
 * A kernel is a C function, launched with cuLaunchKernel or its relatives. It is called once for a
 * launch, whatever the grid, with a copy of the arguments laid out as in a struct. It runs on any
 * thread, under the driver's lock: it may call only the last four functions of this section, and a
 * body in Python suits only a program with one Python thread. */

typedef void (*moorage_sim_body)(const void* arguments);
/* Makes a CUfunction whose `count` parameters have these sizes. Each is aligned to the largest
 * power of two, up to 8, that divides its size. */
int moorage_sim_function(moorage_sim_body body, const size_t* sizes, size_t count, void** handle);
/* The same for a CUkernel. */
int moorage_sim_kernel(moorage_sim_body body, const size_t* sizes, size_t count, void** handle);

/* The range as a pointer that is good until the body returns. The access takes modelled time. If
 * the device may not use the range so at this moment, the result is null and the context has
 * faulted: its calls fail with CUDA_ERROR_ILLEGAL_ADDRESS until it is reset. */
const void* moorage_sim_read(uint64_t address, uint64_t bytes);
void* moorage_sim_write(uint64_t address, uint64_t bytes);
/* Takes modelled time without touching memory. */
void moorage_sim_compute(uint64_t nanoseconds);
/* For a kernel that waits for something. 1: the kernel goes on running, and its body will be called
 * again soon. 0: it has waited for `limit_ms` of real time, and ends when the body returns. */
int moorage_sim_spin(uint32_t limit_ms);

/* ---- Faults ----
 * Functions are named as in the CUDA manual ("cuMemAlloc"); a suffix such as _v2 is ignored. An
 * injected failure has no other effect. An unknown name gives CUDA_ERROR_NOT_FOUND. */

/* Fails the `nth` next call (1 is the very next) with `result`, once. Requests add up. */
int moorage_sim_fail_nth(const char* function, uint64_t nth, int result);
/* Fails each call of the comma-separated `functions` with probability `rate`. */
int moorage_sim_fail_randomly(const char* functions, double rate, int result, uint64_t seed);
void moorage_sim_clear_faults(void);
/* The next call of `function` stops before it does anything, until moorage_sim_resume. Other
 * threads' calls go on meanwhile. */
int moorage_sim_pause(const char* function);
/* 1 while a call has stopped so, else 0. */
int moorage_sim_is_paused(void);
void moorage_sim_resume(void);

/* ---- Observation ---- */

/* Calls so far, failed ones included. Null means all functions. */
uint64_t moorage_sim_calls(const char* function);
/* Misuses that a GPU punishes late or silently: unmapping memory that queued work uses, using a
 * destroyed stream or event, breaking a capture, calling CUDA from a host function. */
uint64_t moorage_sim_violations(void);
/* The last one in words, or "". Valid until this thread calls it again. */
const char* moorage_sim_last_violation(void);
/* Bytes of allocations and pages on the device with this ordinal; contexts are not included. */
uint64_t moorage_sim_device_bytes(int device);
/* Bytes of pinned host pages from cuMemCreate. */
uint64_t moorage_sim_host_bytes(void);

/* One accepted cuMemAdvise or cuMemPrefetchAsync. */
typedef struct moorage_sim_hint {
  uint64_t address;
  uint64_t bytes;
  int advice;        /* A CUmem_advise, or 0 for a prefetch. */
  int location_type; /* A CUmemLocationType. */
  int location_id;
} moorage_sim_hint;

/* Copies the first `capacity` hints, oldest first, and returns how many there are in all. */
size_t moorage_sim_hints(moorage_sim_hint* hints, size_t capacity);

/* ---- The machine ---- */

/* With 0, devices report no virtual memory management and its functions are refused. */
void moorage_sim_set_virtual_memory(int supported);
/* Makes the device hold exactly `bytes` of allocations: its contexts then cost nothing.
 * Call it after cuInit. */
int moorage_sim_set_capacity(int device, uint64_t bytes);
/* cuMemCreate runs out of memory when this process's host pages would pass `bytes`. */
void moorage_sim_set_host_capacity(uint64_t bytes);
/* cuMemCreate answers every request for host pages with `result`, until that is set to 0. */
void moorage_sim_refuse_host_pages(int result);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
