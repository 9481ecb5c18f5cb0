// IOSurface. The memory is protected unless it is locked, so a stray access is a crash.

#import "standin.h"
#include <pthread.h>
#include <sys/mman.h>

enum { Page = 16384, ReadOnly = 1, Refused = -1 };

struct __IOSurface {
    void *memory;
    size_t size;
    long references, write_locks, read_locks, evaluations;
    BOOL holds_output;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

// Changes one of a surface's counts of users, and its protection to match. Needs the mutex.
static void change_users(IOSurfaceRef surface, long *users, long change) {
    *users += change;
    int protection = surface->read_locks ? PROT_READ : PROT_NONE;
    if (surface->write_locks || surface->evaluations) protection = PROT_READ | PROT_WRITE;
    if (mprotect(surface->memory, surface->size, protection) != 0) complain(@"mprotect failed");
}

static size_t property(NSDictionary *properties, NSString *key) {
    id value = [properties objectForKey:key];
    require([value isKindOfClass:[NSNumber class]], @"a surface needs the number %@", key);
    return [value unsignedLongLongValue];
}

IOSurfaceRef IOSurfaceCreate(NSDictionary *properties) {
    require_pool();
    size_t size = property(properties, @"IOSurfaceAllocSize");
    require(size > 0 && size % Page == 0, @"a surface must be whole pages");
    require(property(properties, @"IOSurfaceWidth") == size &&
                property(properties, @"IOSurfaceBytesPerRow") == size &&
                property(properties, @"IOSurfaceHeight") == 1 &&
                property(properties, @"IOSurfaceBytesPerElement") == 1 &&
                property(properties, @"IOSurfacePixelFormat") == 0,
            @"a surface must be one row of bytes");
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    // Nothing promises that a new surface is zero.
    memset(memory, 0x5a, size);
    mprotect(memory, size, PROT_NONE);
    IOSurfaceRef surface = malloc(sizeof *surface);
    *surface = (struct __IOSurface){.memory = memory, .size = size, .references = 1};
    count(LiveSurfaces, 1);
    return surface;
}

size_t IOSurfaceGetAllocSize(IOSurfaceRef surface) { return surface->size; }
void *IOSurfaceGetBaseAddress(IOSurfaceRef surface) { return surface->memory; }

static int32_t change_locks(IOSurfaceRef surface, uint32_t options, long change) {
    pthread_mutex_lock(&mutex);
    long *locks = options == ReadOnly ? &surface->read_locks : &surface->write_locks;
    NSString *problem = options > ReadOnly     ? @"a surface was locked with unknown options"
                        : *locks + change < 0  ? @"a surface was unlocked without a lock of the same options"
                        : surface->evaluations ? @"a surface was locked during an evaluation"
                                               : nil;
    if (!problem) change_users(surface, locks, change);
    pthread_mutex_unlock(&mutex);
    if (problem) complain(problem);
    return problem ? Refused : 0;
}

int32_t IOSurfaceLock(IOSurfaceRef surface, uint32_t options, uint32_t *seed) {
    dawdle_if("slow-locks");
    return change_locks(surface, options, 1);
}

int32_t IOSurfaceUnlock(IOSurfaceRef surface, uint32_t options, uint32_t *seed) {
    return change_locks(surface, options, -1);
}

void *begin_engine_access(IOSurfaceRef surface) {
    pthread_mutex_lock(&mutex);
    bool locked = surface->read_locks || surface->write_locks;
    if (!locked) change_users(surface, &surface->evaluations, 1);
    pthread_mutex_unlock(&mutex);
    return locked ? NULL : surface->memory;
}

BOOL holds_output(IOSurfaceRef surface) { return surface->holds_output; }

void end_engine_access(IOSurfaceRef surface, BOOL has_written) {
    pthread_mutex_lock(&mutex);
    surface->holds_output |= has_written;
    change_users(surface, &surface->evaluations, -1);
    pthread_mutex_unlock(&mutex);
}

void retain_surface(IOSurfaceRef surface) { __atomic_add_fetch(&surface->references, 1, __ATOMIC_SEQ_CST); }

void CFRelease(IOSurfaceRef surface) {
    if (__atomic_sub_fetch(&surface->references, 1, __ATOMIC_SEQ_CST) > 0) return;
    if (surface->read_locks || surface->write_locks) complain(@"a surface was freed while locked");
    munmap(surface->memory, surface->size);
    free(surface);
    count(LiveSurfaces, -1);
}
