// Requests with a handler. They end newest first, on a thread that is not the caller's.
#import "standin.h"
#include <pthread.h>

typedef struct Block {
    void *isa;
    int flags, reserved;
    void (*invoke)(struct Block *, BOOL, NSError *);
} Block;

enum { MostJobs = 4096 };
static struct Job {
    LoadedProgram *program;
    _ANERequest *request;
} jobs[MostJobs];
static size_t waiting;
static bool is_held, is_busy;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

// For tests: while held, no request ends.
void standin_hold(bool hold) {
    pthread_mutex_lock(&mutex);
    is_held = hold;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

size_t standin_waiting(void) { return __atomic_load_n(&waiting, __ATOMIC_SEQ_CST); }

void await_handlers(void) {
    pthread_mutex_lock(&mutex);
    while (is_busy) pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
}

static void finish(struct Job job) {
    NSError *error = nil;
    await_events(job.request->events);
    BOOL succeeded = [job.program run:job.request error:&error];
    if (succeeded) signal_events(job.request->events);
    Block *handler = job.request->handler;
    if (!fault("lost-handler")) handler->invoke(handler, succeeded, error);
    // As in Apple's runtime, the slot is freed only after the handler.
    __atomic_sub_fetch(&job.program->slots, 1, __ATOMIC_SEQ_CST);
    [job.request release];
    [job.program release];
}

static void *serve(void *unused) {
    GSRegisterCurrentThread();
    pthread_mutex_lock(&mutex);
    for (;;) {
        while (is_held || !waiting) pthread_cond_wait(&changed, &mutex);
        struct Job job = jobs[--waiting];
        is_busy = true;
        pthread_mutex_unlock(&mutex);
        NSAutoreleasePool *pool = [NSAutoreleasePool new];
        finish(job);
        [pool release];
        pthread_mutex_lock(&mutex);
        is_busy = false;
        pthread_cond_broadcast(&changed);
    }
    return NULL;
}

static void start_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, serve, NULL);
    pthread_detach(thread);
}

BOOL enqueue(LoadedProgram *program, _ANERequest *request) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_thread);
    pthread_mutex_lock(&mutex);
    while (is_busy && program->slots >= QueueDepth) pthread_cond_wait(&changed, &mutex);
    BOOL fits = program->slots < QueueDepth && waiting < MostJobs;
    if (fits) {
        __atomic_add_fetch(&program->slots, 1, __ATOMIC_SEQ_CST);
        jobs[waiting++] = (struct Job){[program retain], [request retain]};
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&mutex);
    require(fits, @"more requests were in flight than the queue holds");
    return YES;
}
