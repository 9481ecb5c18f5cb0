// Linked into each test executable: the runtime functions that objc2 needs and GCC's runtime lacks.

#import <Foundation/Foundation.h>

id objc_retain(id object) { return [object retain]; }
id objc_retainAutoreleasedReturnValue(id object) { return [object retain]; }
id objc_autorelease(id object) { return [object autorelease]; }
void objc_release(id object) { [object release]; }
void *objc_autoreleasePoolPush(void) { return [NSAutoreleasePool new]; }
void objc_autoreleasePoolPop(void *pool) { [(id)pool release]; }

// GCC's header has this only as an inline function, which takes the name in C.
Class exported_object_getClass(id object) __asm__("object_getClass");
Class exported_object_getClass(id object) { return object_getClass(object); }

Class *objc_copyClassList(unsigned int *count) {
    int capacity = objc_getClassList(NULL, 0);
    Class *classes = calloc(capacity + 1, sizeof *classes);
    *count = objc_getClassList(classes, capacity);
    return classes;
}

const char *__real_method_getTypeEncoding(Method method);

// Respells GCC's type encodings as Clang writes them, so that objc2 can check every message.
const char *__wrap_method_getTypeEncoding(Method method) {
    // GNUstep's NSStringEncoding is an enum that GCC encodes as unsigned.
    const char *name = sel_getName(method_getName(method));
    if (strcmp(name, "initWithBytes:length:encoding:") == 0) return "@@:^vQi";
    if (strcmp(name, "lengthOfBytesUsingEncoding:") == 0) return "Q@:i";

    // GCC has no blocks.
    if (strcmp(name, "setCompletionHandler:") == 0) return "v@:@?";

    // GCC puts the `r` of a pointer to const after the `^`.
    const char *encoding = __real_method_getTypeEncoding(method);
    if (!strstr(encoding, "^r")) return encoding;
    char respelt[strlen(encoding) + 1];
    strcpy(respelt, encoding);
    for (char *found; (found = strstr(respelt, "^r"));) memmove(found + 1, found + 2, strlen(found + 1));
    // The selector table keeps one copy of each string for good.
    return sel_getName(sel_registerName(respelt));
}

Class __real_objc_getClass(const char *name);

// A class cannot be taken away again, so the faults that remove one hide it from the binding.
Class __wrap_objc_getClass(const char *name) {
    const char *fault = getenv("STANDIN_FAULT") ?: "";
    bool hides_both = strcmp(fault, "no-runtime") == 0, hides_first = strcmp(fault, "missing-class") == 0;
    if ((hides_both || hides_first) && strcmp(name, "_ANEInMemoryModel") == 0) return Nil;
    return hides_both && strcmp(name, "_ANEClient") == 0 ? Nil : __real_objc_getClass(name);
}
