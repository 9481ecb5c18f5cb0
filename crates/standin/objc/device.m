// The Mac that the stand-in claims to be.

#import "standin.h"
#include <ctype.h>
#include <objc/runtime.h>

const char *chip(void) { return getenv("STANDIN_CHIP") ?: "m4"; }

long macos(void) { return fault("old-macos") ? 14 : setting("STANDIN_MACOS", 27); }

static int answer(const void *value, size_t length, void *buffer, size_t *capacity) {
    if (length > *capacity) return -1;
    memcpy(buffer, value, *capacity = length);
    return 0;
}

// STANDIN_CORES lists the kinds of core, the fastest first, as in "Performance 4,Efficiency 6".
static int describe_cores(const char *name, void *buffer, size_t *capacity) {
    int level = 0, cores, length;
    char kind[32], key[64];
    const char *rest = getenv("STANDIN_CORES") ?: "";
    for (; sscanf(rest, "%31s %d%n", kind, &cores, &length) == 2; level++) {
        snprintf(key, sizeof key, "hw.perflevel%d.name", level);
        if (strcmp(name, key) == 0) return answer(kind, strlen(kind) + 1, buffer, capacity);
        snprintf(key, sizeof key, "hw.perflevel%d.physicalcpu", level);
        if (strcmp(name, key) == 0) return answer(&cores, sizeof cores, buffer, capacity);
        rest += length + (rest[length] == ',');
    }
    return strcmp(name, "hw.nperflevels") == 0 ? answer(&level, sizeof level, buffer, capacity) : -1;
}

int sysctlbyname(const char *name, void *buffer, size_t *capacity, void *new_value, size_t new_length) {
    if (new_value || new_length) complain(@"%s must not be set", name);
    if (strcmp(name, "machdep.cpu.brand_string") == 0) {
        char brand[64];
        snprintf(brand, sizeof brand, "Apple %s", chip());
        brand[strlen("Apple ")] = toupper(brand[strlen("Apple ")]);
        return answer(brand, strlen(brand) + 1, buffer, capacity);
    }
    if (strcmp(name, "kern.osproductversion") == 0) {
        char version[32];
        snprintf(version, sizeof version, "%ld.7.1", macos());
        return answer(version, strlen(version) + 1, buffer, capacity);
    }
    if (strcmp(name, "kern.osversion") == 0) {
        const char *build = getenv("STANDIN_BUILD") ?: "24A335";
        return answer(build, strlen(build) + 1, buffer, capacity);
    }
    // An Intel Mac has neither of the flags.
    if (fault("intel")) return -1;
    int yes = 1, translated = fault("rosetta");
    if (strcmp(name, "hw.optional.arm64") == 0) return answer(&yes, sizeof yes, buffer, capacity);
    if (strcmp(name, "sysctl.proc_translated") == 0) return answer(&translated, sizeof yes, buffer, capacity);
    return describe_cores(name, buffer, capacity);
}

enum { Host = 7, VmInfo64 = 4, VmInfo64Words = 38, WireCount = 3, Page = 16384 };
static long wired_bytes = 1L << 30;

void wire(long bytes) {
    if (!fault("no-wiring")) __atomic_add_fetch(&wired_bytes, bytes, __ATOMIC_SEQ_CST);
}

unsigned int mach_host_self(void) { return Host; }

int host_statistics64(unsigned int host, int flavor, unsigned int *words, unsigned int *count) {
    if (host != Host || flavor != VmInfo64 || *count < VmInfo64Words) return -1;
    *count = VmInfo64Words;
    memset(words, 0, VmInfo64Words * sizeof *words);
    words[WireCount] = __atomic_load_n(&wired_bytes, __ATOMIC_SEQ_CST) / Page;
    return 0;
}

@interface _ANEDeviceInfo : StandinObject
@end

static BOOL is_virtual_machine(id class, SEL selector) {
    require_pool();
    return fault("no-engine");
}

@implementation _ANEDeviceInfo
+ (void)load {
    if (fault("bare-interface")) return;
    SEL selector = sel_registerName("isVirtualMachine");
    class_addMethod(object_getClass(self), selector, (IMP)(void *)is_virtual_machine, "C16@0:8");
}

+ (BOOL)hasANE {
    require_pool();
    return !fault("no-engine");
}

+ (NSString *)aneArchitectureType {
    return fault("no-engine") ? nil : @"h16g";
}
+ (unsigned int)numANEs {
    return 1;
}
+ (unsigned int)numANECores {
    return fault("no-engine") ? 2 : 16;
}
@end
